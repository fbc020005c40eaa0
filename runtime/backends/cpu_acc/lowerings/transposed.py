"""ConvTranspose, as one ordinary convolution for each phase of its strides."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....graph import Layer, Tensors, Window
from ..program import Program
from ..weights import in_panels
from .convolution import in_groups
from .images import image, output_image, padded
from .product import multiply, packed_bias
from .rule import Lowering

_MOST_PHASES = 4096


class _Phase(NamedTuple):
    """Along one axis: every stride-th output, and the taps that reach those."""

    outputs: range
    taps: tuple[int, ...]
    inputs: list[int]
    """The input that each tap reads for the first of the outputs."""


def _phases(window: Window, axis: int) -> list[_Phase]:
    stride, size, phases = window.strides[axis], window.output[axis], []
    for first in range(min(stride, size)):
        spots = [
            first + window.before[axis] - tap * window.dilations[axis]
            for tap in range(window.kernel[axis])
        ]
        taps = tuple(tap for tap, spot in enumerate(spots) if spot % stride == 0)
        phases.append(_Phase(range(first, size, stride), taps, [spots[t] // stride for t in taps]))
    return phases


def _filters(
    program: Program, name: str, groups: int, taps: tuple[tuple[int, ...], ...]
) -> NDArray[np.float32]:
    filters = program.value(name)
    chosen = filters[(..., *np.ix_(*(np.array(along, int) for along in taps)))]
    by_tap = chosen.reshape(groups, len(filters) // groups, filters.shape[1], chosen[0, 0].size)
    return in_panels(by_tap.transpose(0, 3, 1, 2), program.isa.panel, depth_axes=2)


def _transposed(program: Program, layer: Layer) -> None:
    x, name, groups = (
        image(program, layer.inputs[0]),
        layer.inputs[1],
        layer.attributes.get("group", 1),
    )
    window = Window.of_transposed(layer, x.shape[1:-1], program.value(name).shape[2:])
    axes = [_phases(window, axis) for axis in range(x.rank - 2)]
    before = tuple(max([0, *(-i for phase in axis for i in phase.inputs)]) for axis in axes)
    after = tuple(
        max([0, *(i + len(phase.outputs) - size for phase in axis for i in phase.inputs)])
        for axis, size in zip(axes, x.shape[1:], strict=False)
    )
    x = in_groups(padded(program, x, before, after), groups)
    out = in_groups(output_image(program, layer.outputs[0]), groups)
    bias = packed_bias(program, layer.input(2), out.shape[-1], groups)
    for phases in itertools.product(*axes):
        part, taps = out, tuple(phase.taps for phase in phases)
        for axis, phase in enumerate(phases, 2):
            part = part.sliced(axis, phase.outputs)
        places = itertools.product(*(phase.inputs for phase in phases))
        offsets = [int(np.dot(np.add(place, before), x.strides[2:-1])) for place in places]
        make = partial(_filters, program, name, groups, taps)
        weights = program.packed(("phase", groups, taps), [name], make)
        rows = x.strided((*part.shape[:-1], x.shape[-1]), x.strides)
        multiply(program, rows, weights, part, batch_rank=1, taps=offsets, bias=bias)


def _check(layer: Layer, tensors: Tensors) -> str | None:
    phases = np.prod(layer.attributes.get("strides", 1), dtype=float)
    return f"its strides make over {_MOST_PHASES} phases" if phases > _MOST_PHASES else None


LOWERINGS = {"ConvTranspose": Lowering(_transposed, constants=(1, 2), check=_check)}
