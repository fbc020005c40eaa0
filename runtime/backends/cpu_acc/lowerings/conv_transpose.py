"""ConvTranspose, as one ordinary convolution for each phase of its strides."""

import itertools
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....graph import Layer, Tensors, Window
from ....graph.sizes import Indices, indices
from ..program import Program
from ..view import View
from ..weights import pack_in_panels
from . import depthwise
from .convolution import in_groups
from .images import image, output_image, padded
from .product import multiply, packed_bias
from .rule import Lowering
from .strided import with_dense_rows

_MAX_PHASES = 4096

_Taps = tuple[tuple[int, ...], ...]


class _Phase(NamedTuple):
    """Along one axis: every stride-th output, and the taps that reach those."""

    outputs: Indices
    taps: tuple[int, ...]
    inputs: list[int]
    """The input that each tap reads for the first of the outputs. They rise evenly."""


def _phases(window: Window, axis: int) -> list[_Phase]:
    """Split one axis of the output into phases, one for each remainder of the stride."""
    stride, size, phases = window.strides[axis], window.output[axis], []
    for first in range(stride if size >= stride else size):
        spots = [
            first + window.before[axis] - tap * window.dilations[axis]
            for tap in range(window.kernel[axis])
        ]
        taps = tuple(tap for tap, spot in enumerate(spots) if spot % stride == 0)[::-1]
        phases.append(
            _Phase(indices(first, size, stride), taps, [spots[t] // stride for t in taps])
        )
    return phases


def _select_taps(filters: NDArray[Any], taps: _Taps) -> NDArray[Any]:
    for axis, along in enumerate(taps, 2):
        filters = filters.take(np.array(along, int), axis)
    return filters


def _by_tap(filters: NDArray[Any], taps: _Taps) -> NDArray[Any]:
    return np.moveaxis(_select_taps(filters, taps), 0, -1)


def _panels(filters: NDArray[Any], taps: _Taps, groups: int, width: int) -> NDArray[Any]:
    chosen = _select_taps(filters, taps)
    by_tap = chosen.reshape(groups, len(filters) // groups, filters.shape[1], chosen[0, 0].size)
    return pack_in_panels(by_tap.transpose(0, 3, 1, 2), width, depth_axes=2)


def _outputs_of(phases: Sequence[_Phase], out: View) -> View:
    for axis, phase in enumerate(phases, 1):
        out = out.sliced(axis, phase.outputs)
    return out


def _transposed(program: Program, layer: Layer) -> None:
    x, filters = image(program, layer.inputs[0]), program.value(layer.inputs[1])
    window = Window.of_transposed(layer, x.shape[1:-1], filters.shape[2:])
    axes = [_phases(window, axis) for axis in range(x.rank - 2)]
    out = output_image(program, layer.outputs[0])
    is_depthwise = layer.attributes.get("group") == x.shape[-1] == out.shape[-1]
    is_covered = all(phase.taps for axis in axes for phase in axis)
    if is_depthwise and is_covered and depthwise.applies(program, layer, window, filters.shape):
        _lower_depthwise(program, layer, axes, with_dense_rows(program, x), out)
    else:
        _lower_dense(program, layer, axes, x, out)


def _lower_depthwise(
    program: Program, layer: Layer, axes: list[list[_Phase]], x: View, out: View
) -> None:
    """Lower each phase as a depthwise convolution."""
    name, bias = layer.inputs[1], packed_bias(program, layer.input(2), out.shape[-1])
    for phases in itertools.product(*axes):
        part, taps = _outputs_of(phases, out), tuple(phase.taps for phase in phases)
        window = Window(
            kernel=tuple(map(len, taps)),
            strides=(1,) * len(phases),
            dilations=tuple(p.inputs[1] - p.inputs[0] if p.inputs[1:] else 1 for p in phases),
            before=tuple(-phase.inputs[0] for phase in phases),
            after=(0,) * len(phases),
            output=part.shape[1:-1],
        )
        weights = program.packed(taps, [name], partial(_by_tap, program.value(name), taps))
        depthwise.convolve(program, window, x, weights, bias, part)


def _lower_dense(
    program: Program, layer: Layer, axes: list[list[_Phase]], x: View, out: View
) -> None:
    """Lower each phase as a matrix product over the padded input."""
    name, groups = layer.inputs[1], layer.attributes.get("group", 1)
    before = tuple(max([0, *(-i for phase in axis for i in phase.inputs)]) for axis in axes)
    after = tuple(
        max([0, *(i + phase.outputs.count - size for phase in axis for i in phase.inputs)])
        for axis, size in zip(axes, x.shape[1:], strict=False)
    )
    x = in_groups(padded(program, x, before, after), groups)
    bias = packed_bias(program, layer.input(2), out.shape[-1] // groups, groups)
    for phases in itertools.product(*axes):
        part, taps = in_groups(_outputs_of(phases, out), groups), tuple(p.taps for p in phases)
        places = itertools.product(*(phase.inputs for phase in phases))
        offsets = [
            sum(map(operator.mul, map(operator.add, place, before), x.strides[2:-1]))
            for place in places
        ]
        make = partial(_panels, program.value(name), taps, groups, program.isa.panel)
        weights = program.packed(("phase", groups, taps), [name], make)
        rows = x.strided((*part.shape[:-1], x.shape[-1]), x.strides)
        multiply(program, rows, weights, part, batch_rank=1, taps=offsets, bias=bias)


def _check(layer: Layer, tensors: Tensors) -> str | None:
    phases = np.prod(layer.attributes.get("strides", 1), dtype=float)
    return f"its strides make over {_MAX_PHASES} phases" if phases > _MAX_PHASES else None


LOWERINGS = {
    "ConvTranspose": Lowering(_transposed, constants=(1, 2), check=_check, builds_axis_table=True)
}
