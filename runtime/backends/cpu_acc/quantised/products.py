"""Lowers the quantised convolutions and matrix products."""

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Activation, Layer, Tensors, Window
from ....graph import quantised as formulas
from ....graph.quantised import BIAS, RESIDUAL, SCALE, ZERO_POINT
from ..jit import FLOAT32
from ..lowerings.rule import Lowering
from ..lowerings.strided import copy, dense
from ..program import Program
from ..view import View, channels_last
from ..weights import in_panels
from .elementwise import byte_range
from .lanes import BYTES, INT16, depth_of
from .product_kernel import UNROLL, depthwise_order, integer_product
from .widening import widened, windowed

_MOST_PHASES = 1024
_SMALL_WEIGHTS_BYTES = 128 << 10
_BLOCK_BYTES = {True: 16 << 10, False: 200 << 10}
"""How much of the image a task covers: for the first cache level if the weights are small."""


def _convolution(p: Program, layer: Layer) -> None:
    x, w = p.view(layer.inputs[0]), p.value(layer.inputs[1])
    window, groups = Window.of(layer, x.shape[2:], w.shape[2:]), layer.attributes.get("group", 1)
    starts, taps = windowed(p, x, _zero_points(p, layer), window)
    y, residual = _outputs(p, layer, channels_last(x.rank))
    if groups == len(w) > 1 == w.shape[1]:
        weights = _packed(p, layer, "depthwise", lambda: _depthwise_panels(p, _steps(p, layer)))
        _multiply(p, layer, starts, taps, weights, y, residual, depthwise=True)
        return
    if groups == 1 and taps.strides[-1] == 2 * x.shape[1]:  # a row of the kernel is one run
        taps = taps.transposed(range(taps.rank - 1))

    def pack() -> NDArray[Any]:
        grouped = np.moveaxis(_steps(p, layer), 1, -1).reshape(
            groups, len(w) // groups, taps.size, -1
        )
        return _panels(p, np.moveaxis(grouped, 1, -1))

    weights = _packed(p, layer, taps.size, pack)
    _multiply(p, layer, starts, taps, weights, y, residual, (2 * w.shape[1], len(w) // groups))


def _transposed(p: Program, layer: Layer) -> None:
    """Outputs that lie a whole stride apart meet the same taps, as in a plain convolution."""
    x, w = p.view(layer.inputs[0]), p.value(layer.inputs[1])
    window = Window.of_transposed(layer, x.shape[2:], w.shape[2:])
    axes = [_phases(window, axis) for axis in range(x.rank - 2)]
    pads = []
    for size, phases in zip(x.shape[2:], axes, strict=True):
        reach = [(shifts[-1], shifts[0] + len(places)) for places, _, shifts in phases]
        pads.append((max(0, -min(a for a, _ in reach)), max(0, max(b for _, b in reach) - size)))
    order = channels_last(x.rank)
    image = widened(p, x.transposed(order), _zero_points(p, layer), [(0, 0), *pads, (0, 0)])
    y, residual = _outputs(p, layer, order)
    for index, phase in enumerate(itertools.product(*axes)):
        starts, part, added = image.transposed(range(x.rank - 1)), y, residual
        tap_strides = []
        for axis, (places, _, shifts) in enumerate(phase, 1):
            first = shifts[0] + pads[axis - 1][0]
            tap_strides.append(starts.strides[axis] * shifts.step)
            starts = starts.sliced(axis, range(first, first + len(places)))
            part, added = part.sliced(axis, places), added and added.sliced(axis, places)
        taps = starts.strided([len(shifts) for _, _, shifts in phase], tap_strides)

        def pack(kept: Any = tuple(kept for _, kept, _ in phase)) -> NDArray[Any]:
            steps = np.moveaxis(_steps(p, layer), (0, 1), (-2, -1))
            chosen = steps[np.ix_(*(taps or [0] for taps in kept))] * all(kept)
            return _panels(p, chosen.reshape(1, -1, *w.shape[:2]))

        _multiply(p, layer, starts, taps, _packed(p, layer, index, pack), part, added)


def _phases(window: Window, axis: int) -> list[tuple[range, list[int], range]]:
    """For each phase: its outputs, its taps, and the input that each tap gives its first output."""
    stride, dilation, phases = window.strides[axis], window.dilations[axis], []
    for phase in range(min(stride, window.output[axis])):
        reach = [phase + window.before[axis] - tap * dilation for tap in range(window.kernel[axis])]
        kept = [tap for tap, distance in enumerate(reach) if distance % stride == 0]
        first, last = (reach[kept[i]] // stride for i in (0, -1)) if kept else (0, 0)
        shifts = range(first, last - 1, -(dilation // math.gcd(dilation, stride)))
        phases.append((range(phase, window.output[axis], stride), kept, shifts))
    return phases


def _matmul(p: Program, layer: Layer) -> None:
    x, w = p.view(layer.inputs[0]), p.tensors[layer.inputs[1]]
    batches, (depth, columns) = math.prod(w.dims[:-2]), w.dims[-2:]
    image = widened(p, x, _zero_points(p, layer))
    y, residual = _outputs(p, layer, range(x.rank), whole=True)
    rows = x.size // depth // batches
    if w.value is None:
        weights = _panels_at_run_time(p, layer)
    else:
        shape = (batches, 1, depth, columns)
        weights = _packed(p, layer, "matrix", lambda: _panels(p, _steps(p, layer).reshape(shape)))
    strides = (columns * y.dtype.itemsize, y.dtype.itemsize)
    y = y.strided((rows, columns * batches), strides)
    starts, taps = image.strided([rows], [2 * depth]), image.strided((), ())
    _multiply(p, layer, starts, taps, weights, y, residual, (2 * rows * depth, rows * columns))


def _zero_points(p: Program, layer: Layer) -> View:
    if not layer.input(ZERO_POINT):
        return p.scalar(0, p.view(layer.inputs[0]).dtype)
    return dense(p, p.view(layer.inputs[ZERO_POINT]))


def _outputs(p: Program, layer: Layer, order: Any, whole: bool = False) -> tuple[View, View | None]:
    """The result and the residual, which lie alike in memory, with their axes in `order`."""
    added = layer.input(RESIDUAL)
    residual = dense(p, p.view(added), order).transposed(order) if added else None
    return p.output(layer.outputs[0], order, whole or bool(added)).transposed(order), residual


def _packed(p: Program, layer: Layer, how: Hashable, make: Callable[[], NDArray[Any]]) -> View:
    return p.packed((layer.outputs[0], how), [layer.inputs[1]], make)


def _steps(p: Program, layer: Layer) -> NDArray[np.int16]:
    """The weights less their zero points."""
    axis, w = formulas.CHANNEL_AXIS[layer.op.removeprefix("Quantised")], p.value(layer.inputs[1])
    return np.moveaxis(np.moveaxis(w, axis, -1) - layer.attributes["weight_zero"], -1, axis)


def _filled(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths) if any(widths[axis]) else array


def _panels(p: Program, steps: NDArray[Any]) -> NDArray[Any]:
    """[groups, taps, run, columns] as [groups, panels, taps, run / depth, panel, depth]."""
    depth, (groups, taps, _, columns) = depth_of(p.isa), steps.shape
    steps = _filled(_filled(steps, 2, depth * UNROLL), 3, p.isa.panel)
    cut = steps.reshape(groups, taps, -1, depth, -(-columns // p.isa.panel), p.isa.panel)
    return cut.transpose(0, 4, 1, 2, 5, 3)


def _depthwise_panels(p: Program, steps: NDArray[Any]) -> NDArray[Any]:
    """[channels, 1, *kernel] as [1, panels, taps / depth, 1, panel, depth]."""
    depth = depth_of(p.isa)
    panels = in_panels(
        _filled(steps.reshape(1, len(steps), -1).swapaxes(1, 2), 1, depth), p.isa.panel
    )
    cut = panels[..., depthwise_order(p.isa)].reshape(*panels.shape[:2], -1, 1, depth, p.isa.panel)
    return cut.swapaxes(-1, -2)


def _panels_at_run_time(p: Program, layer: Layer) -> View:
    w, depth, panel = p.view(layer.inputs[1]), depth_of(p.isa), p.isa.panel
    pads = [(0, 0)] * (w.rank - 2) + [
        (0, -w.shape[-2] % (depth * UNROLL)),
        (0, -w.shape[-1] % panel),
    ]
    steps = widened(p, w, p.scalar(layer.attributes["weight_zero"].item(), w.dtype), pads)
    (length, columns), row = steps.shape[-2:], steps.strides[-2]
    shape = (math.prod(w.shape[:-2]), columns // panel, 1, length // depth, panel, depth)
    panels = View.dense(shape, INT16)
    copy(p, steps.strided(shape, (length * row, 2 * panel, 0, depth * row, 2, row)), panels)
    return panels


def _multiply(
    p: Program,
    layer: Layer,
    starts: View,
    taps: View,
    weights: View,
    y: View,
    residual: View | None,
    group_steps: tuple[int, int] = (0, 0),
    depthwise: bool = False,
) -> None:
    """`y`'s last axis has all the groups' columns. A group's step in it counts values."""
    isa, (groups, _, tap_count, steps, _, depth) = p.isa, weights.shape
    rows, columns = starts.size, y.shape[-1] // groups
    tap_offsets = p.offsets(taps.shape, taps.strides)
    if depthwise:  # the last pair may lack a tap, whose weights are zero
        tap_count, run = tap_count * depth, 2
        tap_offsets = p.table(np.append(tap_offsets.buffer.array, 0))
    else:
        run = 2 * steps * depth
    row_bytes = 4 * columns if depthwise else max(tap_count * run // taps.size**0.5, columns)
    block = _BLOCK_BYTES[weights.buffer.size <= _SMALL_WEIGHTS_BYTES] // int(row_bytes)
    blocks = -(-rows // max(block, 4 * isa.tile_rows))
    if (threads := p.tuning.threads) > 1 and groups * weights.shape[1] < 4 * threads:
        blocks = max(blocks, 4 * threads)
    block = -(-rows // (blocks * isa.tile_rows)) * isa.tile_rows
    p.call(
        integer_product,
        groups * weights.shape[1] * -(-rows // block),
        rows * (weights.size / (10 if depthwise else 25) + y.shape[-1] / 3),
        image=starts,
        starts=p.offsets(starts.shape, starts.strides),
        taps=tap_offsets,
        tap_count=tap_count,
        run=run,
        weights=weights,
        y=y,
        targets=p.offsets(y.shape[:-1], y.strides[:-1]),
        rows=rows,
        block=block,
        columns=columns,
        group_steps=[group_steps[0], group_steps[1] * y.dtype.itemsize],
        residual=residual,
        depthwise=depthwise,
        **_finishing(p, layer, starts, groups, columns),
    )


def _finishing(p: Program, layer: Layer, starts: View, groups: int, columns: int) -> dict[str, Any]:
    def per_channel(what: str, make: Callable[[], Any]) -> View:
        def pack() -> NDArray[Any]:
            return _filled(np.resize(make(), (groups, columns)), 1, p.isa.panel)

        return _packed(p, layer, (what, groups, columns), pack)

    bias = per_channel(
        "bias", lambda: p.value(layer.inputs[BIAS]) if layer.input(BIAS) else np.int32(0)
    )
    arguments: dict[str, Any] = dict.fromkeys(
        ("zero_point", "low", "high", "scale", "scale_offsets"), 0
    )
    arguments |= {"result": "sums", "activation": "clip", "channels": [bias, bias]}
    if grid := layer.attributes.get("result"):
        scale = p.value(layer.inputs[SCALE])
        multipliers = per_channel("multipliers", lambda: formulas.product_multipliers(layer, scale))
        return arguments | byte_range(grid) | {"result": "bytes", "channels": [bias, multipliers]}
    if layer.input(SCALE):
        scales, activation = p.view(layer.inputs[SCALE]), Activation.after(layer)
        step = scales.strides[0] if scales.size > 1 else 0
        return arguments | {
            "result": "floats",
            "channels": [bias, per_channel("scales", lambda: layer.attributes["weight_scale"])],
            "scale": scales,
            "scale_offsets": p.offsets(
                (scales.size, max(starts.size // scales.size, 1)), (step, 0)
            ),
            "activation": activation.kind,
            "low": activation.alpha,
            "high": activation.beta,
        }
    return arguments


def _check_transposed(layer: Layer, tensors: Tensors) -> str | None:
    phases = math.prod(layer.attributes.get("strides", ()))
    return f"its strides make more than {_MOST_PHASES} phases" if phases > _MOST_PHASES else None


_TYPES = BYTES | {FLOAT32}

LOWERINGS = {
    "QuantisedConv": Lowering(_convolution, _TYPES, (1, BIAS)),
    "QuantisedConvTranspose": Lowering(_transposed, _TYPES, (1, BIAS), _check_transposed),
    "QuantisedMatMul": Lowering(_matmul, _TYPES, (BIAS,)),
}
