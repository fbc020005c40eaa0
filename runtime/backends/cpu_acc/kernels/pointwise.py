"""A 1x1 convolution whose weights all stay in the first-level cache.

Its sums are so short that the matrix product's tables and choices would cost a tenth of the time.
"""

from ..jit import FLOAT32, Code, Int, Words, flushing_kernel, fma
from .epilogue import Epilogue

SUMS = 12
"""The vectors in a tile."""
UNROLL = 8


@flushing_kernel
def pointwise(
    k: Code,
    x: Words,
    out: Words,
    residual: Words,
    pixels: Int,
    depth: Int,
    columns: Int,
    weights: Int,
    bias: Int,
    epilogue: Words,
    *,
    vectors: int,
) -> None:
    """Take a few pixels through all the weights, which are panels of `vectors` vectors.

    `x`, `out` and `residual` are [address, bytes from one pixel to the next]. A task is a tile's
    pixels, and the last one repeats the last pixel. `depth` is a multiple of `UNROLL`.
    """
    lanes, height = k.isa.lanes, SUMS // vectors
    line_bytes = 4 * lanes * vectors
    places, table = range(0, line_bytes, 4 * lanes), Words(k, k.stack(8 * height))
    (source, step), (target, out_step) = ((side[0], side[1]) for side in (x, out))
    table[0] = k.vector(range(height)) * out_step
    for task in k.tasks():
        first = task * height
        indices = [first, *((first + i).at_most(pixels - 1) for i in range(1, height))]
        rows, targets = (
            [source + i * step for i in indices],
            [target + i * out_step for i in indices],
        )
        right = k.variable(weights)
        for column in k.range(0, 4 * columns, line_bytes):
            starts = [k.load(bias + column, FLOAT32, lanes, offset=place) for place in places]
            sums = [[k.variable(start) for start in starts] for _ in rows]
            for line in range(0, height * line_bytes, 64):
                k.prefetch(targets[0] + (out_step + column) * height, line, to_write=True)
            for offset in k.range(0, 4 * depth, 4 * UNROLL):
                for term in range(UNROLL):
                    at = right.value + term * line_bytes
                    factors = [k.load(at, FLOAT32, lanes, offset=place) for place in places]
                    for row, totals in zip(rows, sums, strict=True):
                        left = k.load(row + offset, offset=4 * term).splat(lanes)
                        for total, factor in zip(totals, factors, strict=True):
                            total.value = fma(left, factor, total.value)
                right.value += UNROLL * line_bytes
            with k.when(residual[0].differs(0)):
                for i, totals in zip(indices, sums, strict=True):
                    addends = residual[0] + i * residual[1] + column
                    for place, total in zip(places, totals, strict=True):
                        total.value += k.load(addends, FLOAT32, lanes, offset=place)
            ending = Epilogue(epilogue)
            for row, totals in zip(targets, sums, strict=True):
                for place, total in zip(places, totals, strict=True):
                    k.store(row + column, ending.clip(total.value), offset=place)
        Epilogue(epilogue).finish(targets[0], table, (pixels - first).at_most(height), columns)
