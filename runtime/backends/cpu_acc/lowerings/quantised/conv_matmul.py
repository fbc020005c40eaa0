"""Lowers the quantised convolutions and matrix products."""

import itertools
import math
from functools import partial
from typing import NamedTuple

import numpy as np

from .....graph import Layer, Tensors, Window
from .....graph.quantised import BIAS, RESIDUAL, ZERO_POINT
from .....graph.sizes import Indices, indices
from ...jit import FLOAT32
from ...kernels.quantised.vector_ops import BYTES
from ...program import Program
from ...view import Order, View, channels_last
from ..rule import Lowering
from ..strided import dense
from .byte_product import BytePanels, byte_panels, convolve_bytes, multiply_bytes
from .panels import SMALL_WEIGHTS, Array, dense_panels, depthwise_panels, panels_at_run_time
from .product import FEW_ROWS, Destination, multiply, multiply_few_rows
from .widening import widened, windowed

_MAX_PHASES = 1024


def _zero_points(p: Program, layer: Layer) -> View:
    if not layer.input(ZERO_POINT):
        return p.scalar(0, p.view(layer.inputs[0]).dtype)
    return dense(p, p.view(layer.inputs[ZERO_POINT]))


def _destination(p: Program, layer: Layer, order: Order, whole: bool = False) -> Destination:
    """Memory for the layer's output, and its residual in the same order."""
    added = layer.input(RESIDUAL)
    residual = dense(p, p.view(added), order).transposed(order) if added else None
    y = p.output(layer.outputs[0], order, dense=whole or bool(added))
    return Destination(y.transposed(order), residual)


def _byte_panels(p: Program, layer: Layer, few_rows: bool) -> BytePanels | None:
    """The weights for the byte product, unless the layer is too small to repay its set-up."""
    w = p.tensors[layer.inputs[1]]
    is_tiny = w.size <= SMALL_WEIGHTS and few_rows
    return None if w.value is None or is_tiny else byte_panels(p, layer)


def _convolution(p: Program, layer: Layer) -> None:
    x, w = p.view(layer.inputs[0]), p.value(layer.inputs[1])
    window, groups = Window.of(layer, x.shape[2:], w.shape[2:]), layer.attributes.get("group", 1)
    is_pointwise = groups == 1 == math.prod(window.kernel) == math.prod(window.strides)
    few_pixels = (
        is_pointwise and not any(window.before + window.after) and x.size // x.shape[1] <= FEW_ROWS
    )
    if groups == 1 and (panels := _byte_panels(p, layer, few_pixels)):
        to = _destination(p, layer, channels_last(x.rank))
        convolve_bytes(p, layer, window, _zero_points(p, layer), panels, to)
        return
    if few_pixels:
        _few_pixels(p, layer)
        return
    starts, taps = windowed(p, x, _zero_points(p, layer), window)
    to, columns = _destination(p, layer, channels_last(x.rank)), len(w) // groups
    if groups > 1 == columns == w.shape[1]:
        multiply(p, layer, starts, taps, depthwise_panels(p, layer), to, depthwise=True)
        return
    if groups == 1 and window.dilations[-1] == 1:  # a whole row of the kernel is one run
        taps = taps.transposed(range(taps.rank - 1))

    def arrange(steps: Array) -> Array:
        grouped = np.moveaxis(steps, 1, -1).reshape(groups, columns, taps.size, -1)
        return np.moveaxis(grouped, 1, -1)

    weights = dense_panels(p, layer, "filters", arrange)
    multiply(p, layer, starts, taps, weights, to, (w.shape[1], columns))


def _few_pixels(p: Program, layer: Layer) -> None:
    """Lower a 1x1 convolution of a few pixels, such as a classifier's, as a dense layer."""
    x = p.view(layer.inputs[0])
    order, depth = channels_last(x.rank), x.shape[1]
    weights = dense_panels(
        p, layer, "filters", lambda s: s.reshape(-1, depth).T[None, None], few_rows=True
    )
    to = _destination(p, layer, order)
    multiply_few_rows(p, layer, x.transposed(order), _zero_points(p, layer), weights, to)


class _Phase(NamedTuple):
    """Along one axis of a transposed convolution, the outputs that lie whole strides apart."""

    outputs: Indices
    taps: list[int]
    inputs: range
    """What each tap meets for the first of the outputs. With no taps, any one place."""


def _phases(window: Window, axis: int) -> list[_Phase]:
    stride, dilation, phases = window.strides[axis], window.dilations[axis], []
    for start in range(stride if window.output[axis] >= stride else window.output[axis]):
        reach = [start + window.before[axis] - tap * dilation for tap in range(window.kernel[axis])]
        taps = [tap for tap, distance in enumerate(reach) if distance % stride == 0]
        first, last = (reach[taps[i]] // stride for i in (0, -1)) if taps else (0, 0)
        inputs = range(first, last - 1, -(dilation // math.gcd(dilation, stride)))
        phases.append(_Phase(indices(start, window.output[axis], stride), taps, inputs))
    return phases


def _phase_weights(phase: tuple[_Phase, ...], steps: Array) -> Array:
    """The weights of the taps that one phase meets; zeros if it meets none."""
    by_tap = np.moveaxis(steps, (0, 1), (-2, -1))
    chosen = by_tap[np.ix_(*(x.taps or [0] for x in phase))] * all(x.taps for x in phase)
    return np.reshape(chosen, (1, -1, *steps.shape[:2]))


def _transposed(p: Program, layer: Layer) -> None:
    """Lower a transposed convolution as one product for each phase of its strides.

    The outputs of a phase all meet the same taps, as those of a plain convolution do.
    """
    x, order = p.view(layer.inputs[0]), channels_last(len(p.tensors[layer.inputs[0]].dims))
    window = Window.of_transposed(layer, x.shape[2:], p.value(layer.inputs[1]).shape[2:])
    axes, pads = [_phases(window, axis) for axis in range(x.rank - 2)], [(0, 0)]
    for size, phases in zip(x.shape[2:], axes, strict=True):
        first = min(phase.inputs[-1] for phase in phases)
        end = max(phase.inputs[0] + phase.outputs.count for phase in phases)
        pads.append((max(0, -first), max(0, end - size)))
    image = widened(p, x.transposed(order), _zero_points(p, layer), [*pads, (0, 0)])
    whole = _destination(p, layer, order)
    for phase in itertools.product(*axes):
        starts, to = image.transposed(range(x.rank - 1)), whole
        for axis, (outputs, _, inputs) in enumerate(phase, 1):
            first = inputs[0] + pads[axis][0]
            starts = starts.sliced(axis, Indices(first, outputs.count))
            to = to.sliced(axis, outputs)
        steps = (image.strides[axis] * along.inputs.step for axis, along in enumerate(phase, 1))
        taps = image.strided([len(along.inputs) for along in phase], steps)
        how = tuple(tuple(along.taps) for along in phase)
        multiply(
            p, layer, starts, taps, dense_panels(p, layer, how, partial(_phase_weights, phase)), to
        )


def _check_transposed(layer: Layer, tensors: Tensors) -> str | None:
    phases = math.prod(layer.attributes.get("strides", ()))
    return f"its strides make more than {_MAX_PHASES} phases" if phases > _MAX_PHASES else None


def _matmul(p: Program, layer: Layer) -> None:
    x, w = p.view(layer.inputs[0]), p.tensors[layer.inputs[1]]
    matrices, (depth, columns) = math.prod(w.dims[:-2]), w.dims[-2:]
    rows, zero_points = x.size // depth // matrices, _zero_points(p, layer)
    is_tiny = w.size <= SMALL_WEIGHTS and rows <= FEW_ROWS
    if matrices == 1 and (panels := _byte_panels(p, layer, is_tiny)):
        to = _destination(p, layer, range(x.rank), whole=True)
        multiply_bytes(p, layer, x, zero_points, panels, to)
        return
    few_rows = matrices == 1 and rows <= FEW_ROWS
    if w.value is None:
        weights = panels_at_run_time(p, layer)
    else:
        weights = dense_panels(
            p, layer, "matrix", lambda s: s.reshape(matrices, 1, depth, columns), few_rows
        )
    y, residual = _destination(p, layer, range(x.rank), whole=True)
    y = y.strided((rows, matrices * columns), (columns * y.dtype.itemsize, y.dtype.itemsize))
    if few_rows:
        multiply_few_rows(p, layer, x, zero_points, weights, Destination(y, residual))
        return
    image = widened(p, x, zero_points)
    starts, taps = image.strided([rows], [2 * depth]), image.strided((), ())
    steps = rows * depth, rows * columns
    multiply(p, layer, starts, taps, weights, Destination(y, residual), steps)


_TYPES = BYTES | {FLOAT32}

LOWERINGS = {
    "QuantisedConv": Lowering(_convolution, _TYPES, (1, BIAS), builds_axis_table=True),
    "QuantisedConvTranspose": Lowering(
        _transposed, _TYPES, (1, BIAS), _check_transposed, builds_axis_table=True
    ),
    "QuantisedMatMul": Lowering(_matmul, _TYPES, (BIAS,)),
}
