"""The `fast_math` option: where it applies, and its products with constant weights."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from ....graph import Activation, Layer
from ..kernels.narrow.dots import BFLOAT16, DOTS
from ..kernels.narrow.product import Conversion, bfloat16_product
from ..program import Program
from ..view import Order, View
from .blocking import has_few_queries
from .narrow import in_panels, plan_tasks

_MIN_DEPTH, _MIN_COLUMNS = 48, 16
"""A smaller product would be mostly padding."""


def _is_on(program: Program) -> bool:
    return program.config.fast_math and program.isa.bfloat16_dot is not None


def applies(program: Program, depth: int, columns: int) -> bool:
    """Whether a product with a constant matrix of this shape is to be taken in bfloat16."""
    return _is_on(program) and depth >= _MIN_DEPTH and columns >= _MIN_COLUMNS


def attends(program: Program, layer: Layer) -> bool:
    """Whether a layer is attention whose products are to be taken in bfloat16."""
    if not _is_on(program) or layer.op not in ("FusedAttention", "FusedGroupedAttention"):
        return False
    q, k = (program.tensors[name].dims for name in layer.inputs[:2])
    return not has_few_queries(q[-2], k[-1])


def is_only_read_rounded(program: Program, name: str) -> bool:
    """Whether a tensor's only use is as a factor in bfloat16, so that it may be stored as such."""
    reader = program.sole_readers.get(name)
    while reader is not None and reader.op in ("Reshape", "Transpose"):
        name = reader.outputs[0]
        reader = program.sole_readers.get(name)
    if reader is None:
        return False
    if reader.op in ("FusedMatMul", "FusedProjections"):
        columns = sum(program.tensors[x].dims[-1] for x in reader.outputs)
        depth = program.tensors[name].dims[-1]
        return name == reader.inputs[0] and applies(program, depth, columns)
    return name in reader.inputs[:3] and attends(program, reader)


def output(program: Program, name: str, order: Order | None = None) -> View:
    """Memory for the result of a kernel that can round it, in bfloat16 if that loses nothing."""
    if is_only_read_rounded(program, name):
        program.bind(name, View.dense(program.tensors[name].dims, BFLOAT16, order))
    return program.output(name, order)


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
