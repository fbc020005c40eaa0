"""Elementwise steps over any views, and the copies that change a layout."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ....graph import Shape
from ....graph.sizes import (
    Indices,
    example,
    is_below,
    is_symbolic,
    larger,
    same,
    smaller,
    stays_below,
)
from ...strides import merged_axes
from ..jit import DType, Value
from ..kernels.formulas import identity
from ..kernels.strided import Access, elementwise
from ..program import Program
from ..view import Order, View

_BLOCK = 4096
"""Elements in a task."""
_TILE = 64
"""The side of a task's square when it transposes."""


def apply(
    program: Program, function: Callable[..., Value], out: View, *inputs: View, cycles: float = 0.3
) -> None:
    """out = function(*inputs), broadcast and converted. `cycles` is the cost of one element.

    The function names a variant, so it must be the same object each time.
    """
    if not out.size:
        return
    views = [out, *(view.broadcast(out.shape) for view in inputs)]
    order = out.order
    ordered = [tuple([view.strides[axis] for axis in order]) for view in views]
    loops = merged_axes(tuple([out.shape[axis] for axis in order]), ordered)[::-1]
    itemsizes = tuple([view.dtype.itemsize for view in views])
    if len(loops) > 1 and stays_below(loops[0][0], 4) and is_below(4 * loops[0][0], loops[1][0]):
        loops[:2] = loops[1], loops[0]
    loops += [(1, itemsizes)] * (2 - len(loops))
    accesses = tuple(map(_access, loops[0][1], itemsizes))
    columns = _BLOCK
    if "strided" in accesses[1:]:
        # Rows go along the axis on which that input is dense, so its cache lines get used up.
        slot = accesses.index("strided", 1)
        loops[1:] = sorted(loops[1:], key=lambda loop: abs(example(loop[1][slot])) or math.inf)
        columns, cycles = _BLOCK if stays_below(loops[1][0], 16) else _TILE, cycles + 1
        is_copy = function is identity and out.dtype == inputs[0].dtype and accesses[0] == "dense"
        is_crosswise = is_copy and same(loops[1][1][1], out.dtype.itemsize)
        if is_crosswise and _is_at_least(smaller(loops[0][0], loops[1][0]), program.isa.lanes):
            accesses, columns, cycles = ("dense", "crosswise"), _TILE, 0.5
    rows = _BLOCK // smaller(columns, loops[0][0])
    sizes = [size for size, _ in loops]
    program.call(
        elementwise,
        -(-sizes[0] // columns) * -(-sizes[1] // rows) * math.prod(sizes[2:]),
        out.size * cycles,
        operands=views,
        loops=[word for size, strides in loops for word in (size, *strides)],
        loop_count=len(loops),
        block_columns=columns,
        block_rows=rows,
        function=function,
        types=tuple([view.dtype for view in views]),
        accesses=accesses,
    )


def _is_at_least(size: int, least: int) -> bool:
    """True only if it is. False may be wrong by a factor of 2, which saves a plan."""
    return size >= least if example(size) >= least else not is_below(size, least)


def _access(stride: int, itemsize: int) -> Access:
    return "dense" if same(stride, itemsize) else "repeated" if same(stride, 0) else "strided"


def bits_of(dtype: DType) -> DType:
    """The unsigned type of the same size, so that one copy kernel serves all such types."""
    return np.dtype(f"u{dtype.itemsize}")


def copy(program: Program, source: View, target: View) -> None:
    """Add a step that copies `source` into `target`, with broadcasting."""
    bits = bits_of(source.dtype)
    apply(program, identity, replace(target, dtype=bits), replace(source, dtype=bits))


def dense(program: Program, view: View, order: Order | None = None) -> View:
    """The view if it is dense in that order (C order by default), else a copy that is."""
    if view.is_dense(order):
        return view
    target = View.dense(view.shape, view.dtype, order)
    copy(program, view, target)
    return target


def with_dense_rows(program: Program, view: View) -> View:
    """The view if its last axis has no gaps, else a copy in C order."""
    return view if view.is_dense([view.rank - 1]) else dense(program, view)


def by_row(program: Program, view: View | None, batch_rank: int = 0) -> list[View | None]:
    """An operand as [its address, a table of its rows' offsets]; zeros if it is absent."""
    if view is None:
        return [None, None]
    return [view, program.offsets(view.shape[batch_rank:-1], view.strides[batch_rank:-1])]


def reshaped(program: Program, view: View, shape: Shape) -> View:
    """A view if the strides allow it, else a copy."""
    return view.reshaped(shape) or reshaped(program, dense(program, view), shape)


def pad_into(
    program: Program, source: View, before: Shape, target: View, fill: View | None = None
) -> None:
    """Copy `source` to position `before` in `target`, and fill the rest (by default with 0)."""
    fill = fill or program.scalar(0, target.dtype)
    for axis, (start, size) in enumerate(zip(before, source.shape, strict=True)):
        whole = target.shape[axis]
        for is_after, width in enumerate((start, whole - start - size)):
            if is_symbolic([width]) or width > 0:
                count = larger(width, 1)
                with program.when(width):
                    copy(
                        program,
                        fill,
                        target.sliced(axis, Indices(is_after * (whole - count), count)),
                    )
        target = target.sliced(axis, Indices(start, size))
    copy(program, source, target)
