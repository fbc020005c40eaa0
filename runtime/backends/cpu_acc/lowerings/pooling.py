"""MaxPool and AveragePool over one or two axes."""

import math

from ....graph import Layer, Tensors, Window
from ..kernels.tables import pool_taps
from ..kernels.window import pool
from ..program import Program
from .images import along_axis, as_2d, image, output_image, window_2d
from .rule import Lowering
from .strided import with_dense_rows


def _pool(program: Program, layer: Layer) -> None:
    x = image(program, layer.inputs[0])
    window = window_2d(Window.of(layer, x.shape[1:-1]))
    x, out = as_2d(with_dense_rows(program, x)), as_2d(output_image(program, layer.outputs[0]))
    with_pads = bool(layer.attributes.get("count_include_pad"))
    tables = [
        program.filled_table(
            pool_taps,
            (window.output[axis], 3),
            *along_axis(window, axis, size),
            with_pads=with_pads,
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
