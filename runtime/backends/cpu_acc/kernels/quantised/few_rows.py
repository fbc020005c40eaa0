"""The integer product of a few rows, such as a dense layer's at batch 1.

With so few rows, a pass that widens an operand costs as much as the product. So this kernel reads
8-bit rows itself, and widens each weight in a register. Its panels and its results are those of
`integer_product`.
"""

from collections.abc import Sequence

from ...jit import INT32, Code, DType, Int, Value, Words, kernel
from .matmul import UNROLL, OutputWriter, Result
from .vector_ops import INT16, concatenate, dot, overlapping_indices, products_per_lane

TILE_ROWS = 4
"""The most rows that are multiplied at once. This leaves registers for widening the weights."""

_AHEAD_BYTES = 2048
_LINE_BYTES = 64


def _widen_row(k: Code, target: Value, source: Value, depth: Value, zero_point: Value) -> None:
    """Copy a row to int16, less its zero point."""
    wide = 2 * k.isa.lanes
    for is_long in k.branches(depth >= wide):
        lanes = wide if is_long else 1
        for index in overlapping_indices(k, 0, depth, lanes):
            values = k.load(source, zero_point.dtype, lanes, offset=index).to(INT16)
            k.store(target, values - zero_point.to(INT16), offset=index * 2)


def _sums(k: Code, rows: Sequence[Value], panel: Value, run: Value, dtype: DType) -> list[Value]:
    """Multiply int16 rows of `run` bytes by a panel, giving a vector of sums for each."""
    isa, depth = k.isa, products_per_lane(k.isa)
    size, zeros = depth * isa.lanes, k.constant(0, INT32, isa.lanes)
    tile = [[k.variable(zeros) for _ in range(isa.tile_vectors)] for _ in rows]
    weights, stride = k.variable(panel), UNROLL * depth * isa.panel * dtype.itemsize
    for along in k.range(0, run, 2 * depth * UNROLL):
        for line in range(0, stride, _LINE_BYTES):
            k.prefetch(weights.value, _AHEAD_BYTES + line)
        for step in range(UNROLL):
            vectors = range(step * isa.tile_vectors, (step + 1) * isa.tile_vectors)
            places = (i * size * dtype.itemsize for i in vectors)
            columns = [k.load(weights.value, dtype, size, offset=at).to(INT16) for at in places]
            for row, sums in zip(rows, tile, strict=True):
                x = k.load(row, INT32 if depth == 2 else INT16, offset=along + 2 * depth * step)
                for total, column in zip(sums, columns, strict=True):
                    total.value += dot(k, x.splat(isa.lanes).view(INT16), column)
        weights.value += stride
    return [concatenate([total.value for total in sums]) for sums in tile]


@kernel
def few_rows_product(
    k: Code,
    x: Int,
    sources: Words,
    zero_points: Int,
    zero_point_offsets: Words,
    rows: Int,
    depth: Int,
    run: Int,
    weights: Int,
    y: Int,
    targets: Words,
    columns: Int,
    finishing: Words,
    *,
    dtype: DType,
    weight_dtype: DType,
    result: Result,
    activation: str,
) -> None:
    """Multiply 8-bit rows of `depth` values by packed weights. A task is one panel of columns.

    The scratch memory takes the rows as int16, `run` bytes apart. What lies past a row's end there
    meets weights of zero.
    """
    isa, item = k.isa, 1 if result == "bytes" else 4
    for row in k.range(0, rows):
        zero_point = k.load(zero_points, dtype, offset=zero_point_offsets[row])
        _widen_row(k, k.scratch + row * run, x + sources[row], depth, zero_point)
    panel_bytes, line = run * (isa.panel * weight_dtype.itemsize // 2), 4 * isa.panel
    spilled = k.stack(TILE_ROWS * line)
    for task in k.tasks():
        panel, column = weights + task * panel_bytes, task * isa.panel
        for start in k.range(0, rows, TILE_ROWS):
            count = (rows - start).at_most(TILE_ROWS)
            for height in range(1, TILE_ROWS + 1):
                with k.when(count.equals(height)):
                    bases = [k.scratch + (start + i) * run for i in range(height)]
                    for i, sums in enumerate(_sums(k, bases, panel, run, weight_dtype)):
                        k.store(spilled, sums, offset=i * line)
            writer = OutputWriter(finishing, task, result, activation)
            for row in k.range(start, start + count):
                sums = k.load(spilled, INT32, isa.panel, offset=(row - start) * line)
                writer.store(sums, row, y, targets[row] + column * item, columns - column)
