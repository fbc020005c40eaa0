"""The `fast_math` option: products with constant weights, of factors rounded to bfloat16."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from ....graph import Activation, Layer
from ..kernels.narrow.dots import DOTS
from ..kernels.narrow.product import Conversion, bfloat16_product
from ..program import Program
from ..view import View
from .narrow import BFLOAT16, in_panels, plan_tasks

_MIN_DEPTH, _MIN_COLUMNS = 48, 16
"""A smaller product would be mostly padding."""


def applies(program: Program, depth: int, columns: int) -> bool:
    """Whether a product with a constant matrix of this shape is to be taken in bfloat16."""
    is_on = program.config.fast_math and program.isa.bfloat16_dot is not None
    return is_on and depth >= _MIN_DEPTH and columns >= _MIN_COLUMNS


def keep_rounded(program: Program, layer: Layer) -> None:
    """Have a dense layer store bfloat16, if the only reader of its output would round it anyway."""
    name, reader = layer.outputs[0], program.sole_readers.get(layer)
    if reader is None or reader.op != "FusedMatMul" or reader.inputs[0] != name:
        return
    if all(applies(program, *program.tensors[x.inputs[1]].dims) for x in (layer, reader)):
        program.bind(name, View.dense(program.tensors[name].dims, BFLOAT16))


def multiply(
    program: Program,
    a: View,
    names: Sequence[str],
    matrix: Callable[[], NDArray[np.float32]],
    out: View,
    *,
    taps: Sequence[int] = (0,),
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation = Activation(),  # noqa: B008 - it is frozen
) -> None:
    """out = activation(a @ matrix + bias + residual), with operands as `product.multiply` has them.

    The matrix depends only on the named constants.
    """
    name = program.isa.bfloat16_dot or ""
    dot = DOTS[name]

    def pack() -> NDArray[Any]:
        with np.errstate(all="ignore"):
            return in_panels(matrix().astype(bfloat16).view(np.uint16), dot)

    def row_offsets(view: View) -> View:
        return program.offsets(view.shape[:-1], view.strides[:-1])

    weights = program.packed("bfloat16", names, pack)
    conversion: Conversion = "none" if a.dtype == BFLOAT16 else "bfloat16"
    tasks, cycles, operands = plan_tasks(program, dot, a, taps, conversion, weights, out)
    if residual:
        program.may_overwrite(residual, out, a)
    program.call(
        bfloat16_product,
        tasks,
        cycles,
        **operands,
        bias=bias or program.zeros(weights.shape[0] * dot.panel),
        out=out,
        out_rows=row_offsets(out),
        residual=residual,
        residual_rows=residual and row_offsets(residual),
        columns=out.shape[-1],
        parameters=[float(activation.alpha), float(activation.beta)],
        dot=name,
        activation=activation.kind,
        has_residual=residual is not None,
        rounds=out.dtype == BFLOAT16,
    )
