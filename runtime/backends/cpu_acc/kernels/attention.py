"""softmax(scale * q @ k + mask) @ v, with the scores never leaving one core's cache."""

import math
from collections.abc import Callable

from ..jit import FLOAT32, Code, Float, Int, Span, Value, Words, flushing_kernel, fma, where
from . import maths

_ROWS_AT_ONCE = 4


@flushing_kernel
def attention(
    k: Code,
    multiply: Int,
    pack_panel: Int,
    heads: Words,
    queries: Int,
    block_rows: Int,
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
    width, blocks, length = k.isa.panel, (queries + block_rows - 1) // block_rows, keys[2]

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
        following = heads.after((task + blocks).at_most(k.end - 1) // blocks * 5)
        for start in k.range(0, count, _ROWS_AT_ONCE):
            indices = [(start + i).at_most(count - 1) for i in range(_ROWS_AT_ONCE)]
            for i in k.range(start, indices[-1] + 1):
                fetch_token(following, first + i)
            rows = [k.scratch + score_rows[i] for i in indices]
            addends = [mask + head[3] + (first + i) * mask_stride for i in indices]
            _softmax(k, rows, addends, length, scale, hides_below, zero_masked_rows.differs(0))
        times(values, count, k.scratch, score_rows, out + head[4], out_rows.after(first))


def _softmax(
    k: Code,
    rows: list[Value],
    addends: list[Value],
    length: Value,
    scale: Value,
    hides_below: Value,
    zero_masked_rows: Value,
) -> None:
    """Replace rows of scores by their weights. A row may be given twice.

    One row alone would mostly wait for its maximum and its sum.
    """

    def rewrite(change: Callable[[int, Span, Value], Value]) -> None:
        for span in k.spans(length):
            changed = [change(i, span, span.load(row)) for i, row in enumerate(rows)]
            for row, vector in zip(rows, changed, strict=True):
                span.store(row, vector)

    def masked(i: int, span: Span, score: Value) -> Value:
        addend = span.load(addends[i])
        score = where(addend < hides_below, addend, fma(score, scale, addend))
        tops[i].value = tops[i].value.at_least(span.fill_masked(score, -math.inf))
        return score

    def exponential(i: int, span: Span, score: Value) -> Value:
        term = maths.exp_of_negative(score - largest[i])
        totals[i].value += span.fill_masked(term, 0)
        return term

    tops, totals = (
        [k.variable(k.constant(start, FLOAT32, k.isa.lanes)) for _ in rows]
        for start in (-math.inf, 0)
    )
    rewrite(masked)
    largest = [k.reduce_lanes(top.value, Value.at_least) for top in tops]
    rewrite(exponential)
    factors = [1 / k.reduce_lanes(total.value, Value.__add__) for total in totals]
    are_void = [factor.differs(factor) & zero_masked_rows for factor in factors]
    rewrite(lambda i, span, term: where(are_void[i], 0, term * factors[i]))
