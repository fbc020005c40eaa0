"""softmax(scale * q @ k + mask) @ v, with the scores never leaving one core's cache."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..jit import FLOAT32, Code, Float, Int, Span, Value, Words, flushing_kernel, fma, where
from . import maths

BLOCK_TILES = 4
"""The height of a block of queries, in register tiles."""
_ROWS_AT_ONCE = 4


class Softmax(NamedTuple):
    """Emits the softmax of rows of scores, all but its division, which is left to the results."""

    k: Code
    length: Value
    scale: Value
    hides_below: Value
    zero_masked_rows: Value

    def groups(self, count: Value) -> Iterator[list[Value]]:
        """Loop over rows, a few at a time: one alone would mostly wait for its maximum and sum."""
        for start in self.k.range(0, count, _ROWS_AT_ONCE):
            yield [(start + i).at_most(count - 1) for i in range(_ROWS_AT_ONCE)]

    def exponentials(
        self, rows: list[Value], addends: list[Value], write: Callable[[int, Span, Value], None]
    ) -> list[Value]:
        """Give each row's terms to `write`, and return the reciprocals of their sums.

        The scores are overwritten. A row may be given twice.
        """
        k = self.k
        tops, totals = (
            [k.variable(k.constant(start, FLOAT32, k.isa.lanes)) for _ in rows]
            for start in (-math.inf, 0)
        )
        for span in k.spans(self.length):
            pairs = [(span.load(x), span.load(y)) for x, y in zip(rows, addends, strict=True)]
            for row, top, (raw, addend) in zip(rows, tops, pairs, strict=True):
                score = where(addend < self.hides_below, addend, fma(raw, self.scale, addend))
                top.value = top.value.at_least(span.fill_masked(score, -math.inf))
                span.store(row, score)
        largest = [k.reduce_lanes(top.value, Value.at_least) for top in tops]
        for span in k.spans(self.length):
            for i, score in enumerate([span.load(row) for row in rows]):
                term = maths.exp_of_negative(score - largest[i])
                totals[i].value += span.fill_masked(term, 0)
                write(i, span, term)
        return [1 / k.reduce_lanes(total.value, Value.__add__).lane(0) for total in totals]

    def normalised(self, sums: Value, factor: Value) -> Value:
        """A row's results, from its weighted sums and what `exponentials` returned for it."""
        return where(factor.differs(factor) & self.zero_masked_rows.differs(0), 0, sums * factor)


@flushing_kernel
def attention(
    k: Code,
    multiply: Int,
    pack_panel: Int,
    heads: Words,
    head_count: Int,
    queries: Int,
    q: Int,
    q_rows: Words,
    keys: Words,
    values: Words,
    mask: Int,
    mask_stride: Int,
    scale: Float,
    hides_below: Float,
    zero_masked_rows: Int,
    score_rows: Words,
    out: Int,
    out_rows: Words,
    zeros: Int,
    epilogue: Words,
) -> None:
    """Compute attention for blocks of queries.

    A task is (head, block of queries). Each head has offsets into q, k, v, the mask and out.

    `keys` and `values` are [address, rows, columns, two strides, offset of their panels in the
    scratch]. The scores are at the start of the scratch.
    """
    block_rows = BLOCK_TILES * k.isa.tile_rows
    width, blocks, length = k.isa.panel, (queries + block_rows - 1) // block_rows, keys[2]
    softmax = Softmax(k, length, scale, hides_below, zero_masked_rows)
    factors = k.stack(4 * BLOCK_TILES * k.isa.tile_rows)

    def times(right: Words, count: Value, a: Value, a_rows: Words, to: Value, rows: Words) -> None:
        for column in k.range(0, right[2], width):
            panel = k.scratch + right[5] + column * right[1] * 4
            k.call(
                multiply,
                *(count, a, a_rows, zeros, 1, right[1], panel, panel),
                (right[2] - column).at_most(width),
                *(zeros, to + column * 4, rows, 0, 0, epilogue, 0, 0),
            )

    def fetch_token(head: Words, token: Value) -> None:
        """Prefetch one token's rows of a head.

        They are short and far apart, so the hardware prefetcher misses them.
        """
        rows = (
            *(q + head[0] + q_rows[token], keys[0] + head[1] + token * keys[4]),
            *(values[0] + head[2] + token * values[3], out + head[4] + out_rows[token]),
        )
        for offset in k.range(0, keys[1] * 4, 64):
            for row in rows:
                k.prefetch(row, offset)

    for task in k.tasks():
        head, first = heads.after(task // blocks * 5), task % blocks * block_rows
        with k.when(first.equals(0) | task.equals(k.first)):
            for right, offset in ((keys, head[1]), (values, head[2])):
                for column in k.range(0, right[2], width):
                    panel = k.scratch + right[5] + column * right[1] * 4
                    source = right[0] + offset + column * right[4]
                    k.call(
                        pack_panel, panel, source, right[1], right[2] - column, right[3], right[4]
                    )
        count = (queries - first).at_most(block_rows)
        times(keys, count, q + head[0], q_rows.after(first), k.scratch, score_rows)
        following = heads.after((task // blocks + 1).at_most(head_count - 1) * 5)
        for indices in softmax.groups(count):
            for i in k.range(indices[0], indices[-1] + 1):
                fetch_token(following, first + i)
            rows = [k.scratch + score_rows[i] for i in indices]

            def write(i: int, span: Span, term: Value, rows: list[Value] = rows) -> None:
                span.store(rows[i], term)

            addends = [mask + head[3] + (first + i) * mask_stride for i in indices]
            found = softmax.exponentials(rows, addends, write)
            for index, factor in zip(indices, found, strict=True):
                k.store(factors, factor, offset=index * 4)
        times(values, count, k.scratch, score_rows, out + head[4], out_rows.after(first))
        for index in k.range(0, count):
            row, factor = out + head[4] + out_rows[first + index], k.load(factors + index * 4)
            for span in k.spans(values[2]):
                span.store(row, softmax.normalised(span.load(row), factor))
