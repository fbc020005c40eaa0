"""MaxPool and AveragePool over one or two axes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Layer, Tensors, Window
from ..jit import INT64
from ..kernels.window import pool
from ..program import Program
from .images import as_2d, image, output_image, taps_within, window_2d
from .rule import Lowering
from .strided import with_dense_rows


def _taps(window: Window, axis: int, size: int, with_pads: bool) -> NDArray[Any]:
    """For each output along an axis: its first input, its count of inputs, and its divisor."""
    counted = inside = taps_within(window, axis, 0, size)
    if with_pads:
        counted = taps_within(window, axis, -window.before[axis], size + window.after[axis])
    return np.stack([inside[:, 0], inside[:, 2], counted[:, 2]], axis=1)


def _pool(program: Program, layer: Layer) -> None:
    x = image(program, layer.inputs[0])
    window = window_2d(Window.of(layer, x.shape[1:-1]))
    x, out = as_2d(with_dense_rows(program, x)), as_2d(output_image(program, layer.outputs[0]))
    with_pads = bool(layer.attributes.get("count_include_pad"))
    tables = [
        program.computed_table(
            (window.output[axis], 3), INT64, _taps, window, axis, size, with_pads
        )
        for axis, size in enumerate(x.shape[1:3])
    ]
    channels, wide = x.shape[-1], 4 * program.isa.lanes
    program.call(
        pool,
        out.shape[0] * out.shape[1],
        out.size * math.prod(window.kernel) / program.isa.lanes,
        x=x,
        x_strides=list(x.strides),
        steps=[x.strides[1] * window.dilations[0], x.strides[2] * window.dilations[1]],
        lines=tables[0],
        columns=tables[1],
        out=out,
        out_strides=list(out.strides),
        height=out.shape[1],
        width=out.shape[2],
        channels=channels,
        lanes=wide if channels >= wide else program.isa.lanes_within(channels),
        average=layer.op == "AveragePool",
    )


def _check(layer: Layer, tensors: Tensors) -> str | None:
    rank = len(tensors[layer.inputs[0]].dims)
    return None if rank in (3, 4) else "it pools over one or two axes only"


LOWERINGS = dict.fromkeys(
    ("AveragePool", "MaxPool"), Lowering(_pool, check=_check, builds_axis_table=True)
)
