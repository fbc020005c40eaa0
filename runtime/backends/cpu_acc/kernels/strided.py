"""Applies a function to each element of strided views: all arithmetic, casts and copies."""

from collections.abc import Callable
from typing import Literal

from ..jit import Code, DType, Int, Span, Value, Words, kernel

Access = Literal["dense", "repeated", "strided", "crosswise"]
"""How an operand's elements lie along the innermost loop.

`crosswise` is dense along the next loop instead. It is for a plain copy, with both loops at
least a vector long.
"""


@kernel
def elementwise(
    k: Code,
    operands: Words,
    loops: Words,
    loop_count: Int,
    block_columns: Int,
    block_rows: Int,
    *,
    function: Callable[..., Value],
    types: tuple[DType, ...],
    accesses: tuple[Access, ...],
) -> None:
    """Apply `function` to each element of strided operands.

    The first operand is the output. A task is a block of the two innermost loops.

    `loops` has, from the innermost outwards, a size and then each operand's stride.
    """
    slots = range(len(types))
    columns, rows = loops, loops.after(1 + len(types))
    across, down = ([loop[1 + slot] for slot in slots] for loop in (columns, rows))
    for task in k.tasks():
        rest, starts, counts = k.variable(task), [k.variable(operands[slot]) for slot in slots], []
        for loop, block in ((columns, block_columns), (rows, block_rows)):
            blocks = (loop[0] + block - 1) // block
            first = rest.value % blocks * block
            rest.value //= blocks
            counts.append((loop[0] - first).at_most(block))
            for slot, start in enumerate(starts):
                start.value += first * loop[1 + slot]
        for level in k.range(2, loop_count):
            loop = loops.after(level * (1 + len(types)))
            index = rest.value % loop[0]
            rest.value //= loop[0]
            for slot, start in enumerate(starts):
                start.value += index * loop[1 + slot]
        if accesses[-1] == "crosswise":
            _transpose(k, types[0], [x.value for x in starts], (down[0], across[1]), counts)
            continue
        for row in k.range(0, counts[1]):
            bases = [start.value + row * step for start, step in zip(starts, down, strict=True)]
            _along_row(k, function, types, accesses, bases, across, counts[0])


def _transpose(
    k: Code, dtype: DType, corners: list[Value], strides: tuple[Value, Value], counts: list[Value]
) -> None:
    """Transpose a block, in squares of one vector each way. The last may overlap earlier ones."""
    lanes, size = k.isa.lanes, dtype.itemsize
    for down in k.range(0, counts[1], lanes):
        for across in k.range(0, counts[0], lanes):
            row, column = down.at_most(counts[1] - lanes), across.at_most(counts[0] - lanes)
            source = corners[1] + column * strides[1] + row * size
            square = [k.load(source, dtype, lanes, offset=i * strides[1]) for i in range(lanes)]
            target = corners[0] + row * strides[0] + column * size
            for i, vector in enumerate(transposed(square)):
                k.store(target, vector, offset=i * strides[0])


def transposed(rows: list[Value]) -> list[Value]:
    """The columns of a square of vectors."""
    square, lanes = list(rows), len(rows)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lanes + i - bit if i & bit else i for i in range(lanes)]
        for i in (i for i in range(lanes) if not i & bit):
            first, second = square[i], square[i + bit]
            square[i] = first.shuffle(low, second)
            square[i + bit] = first.shuffle([pick + bit for pick in low], second)
    return square


def _along_row(
    k: Code,
    function: Callable[..., Value],
    types: tuple[DType, ...],
    accesses: tuple[Access, ...],
    bases: list[Value],
    strides: list[Value],
    count: Value,
) -> None:
    """Apply `function` along the innermost loop, in vectors where the accesses allow it."""
    slots = range(1, len(types))
    repeated = {i: k.load(bases[i], types[i]) for i in slots if accesses[i] == "repeated"}

    def read(slot: int, span: Span) -> Value:
        if slot in repeated:
            return repeated[slot].splat(span.lanes)
        if accesses[slot] == "dense":
            return span.load(bases[slot], types[slot])
        first = bases[slot] + span.index * strides[slot]
        return k.gather([first + lane * strides[slot] for lane in range(span.lanes)], types[slot])

    def result(span: Span) -> Value:
        return function(*(read(slot, span) for slot in slots)).to(types[0])

    lanes = k.isa.lanes
    if accesses[0] != "dense":
        for index in k.range(0, count):
            k.store(bases[0], result(Span(k, index, 1)), offset=index * strides[0])
    elif "strided" in accesses or any(dtype.itemsize < 4 for dtype in types):
        # These have no masked form, so what is left of the row goes one value at a time.
        for start, stop, step in ((0, count & -lanes, lanes), (count & -lanes, count, 1)):
            for index in k.range(start, stop, step):
                span = Span(k, index, step)
                span.store(bases[0], result(span))
    else:
        for span in k.spans(count):
            span.store(bases[0], result(span))
