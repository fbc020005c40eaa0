"""Attention whose two products are taken in bfloat16. The softmax and all sums are float32."""

from ...jit import FLOAT32, Code, Float, Int, Span, Value, Words, flushing_kernel
from ..attention import Softmax
from ..quantised.vector_ops import UINT8
from .dots import BFLOAT16, DOTS, rounded
from .sums import TileSums

PADDING_BYTES = 64
"""Every packed row is padded with zeros to a multiple of this."""


def _pack_rows(k: Code, operand: Words, head: Value, first: Value, count: Value) -> None:
    """Copy some of a head's rows into their part of the scratch, as bfloat16."""
    packer, address, rows, run, taps, at, stride, size = (operand[i] for i in range(8))
    source = address + head, rows + first * 8, count, taps, 1, run
    k.call(packer, k.scratch + at, stride, size, *source)


def _interleave(k: Code, target: Value, source: Value, stride: Value, count: Value) -> None:
    """Make a panel of an even `count` of rows: each column's values lie in pairs."""
    width = k.isa.panel
    picks = [column + row for column in range(width) for row in (0, width)]
    for row in k.range(0, count, 2):
        even, odd = (k.load(source + (row + i) * stride, BFLOAT16, width) for i in range(2))
        k.store(target, even.shuffle(picks, odd), offset=row * (2 * width))


@flushing_kernel
def bfloat16_attention(
    k: Code,
    pack_panel: Int,
    heads: Words,
    shares: Int,
    queries: Int,
    length: Int,
    width: Int,
    q: Words,
    keys: Words,
    values: Words,
    panels: Words,
    scores: Words,
    weights: Words,
    sums: Words,
    mask: Int,
    mask_stride: Int,
    scale: Float,
    hides_below: Float,
    zero_masked_rows: Int,
    out: Int,
    out_stride: Int,
    *,
    dot: str,
    rounds: bool,
) -> None:
    """Compute attention. A task is (head, one of `shares` of its queries).

    - Each head has offsets into q, k, v, the mask and out.
    - `q`, `keys` and `values` are [pack_rows, address, table of the rows' offsets, run, taps], and
      then the packed rows' [offset in the scratch, stride, bytes].
    - `scores`, `weights` and `sums` are [offset in the scratch, stride, bytes] of one tile's rows.
    - `panels` has the offsets in the scratch of the keys' panels and of the values'.
    """
    how, softmax = DOTS[dot], Softmax(k, length, scale, hides_below, zero_masked_rows)
    by_keys, by_values = TileSums(k, how, q[7], q[6]), TileSums(k, how, weights[2], weights[1])
    key_panels, value_panels = k.scratch + panels[0], k.scratch + panels[1]
    padded_length, unit, zero = weights[2] // 2, by_keys.low_rows, k.constant(0, UINT8)
    factors = k.stack(4 * how.rows)

    def row_of(block: Words, index: Value) -> Value:
        return k.scratch + block[0] + index * block[1]

    def pack_keys_and_values(head: Words) -> None:
        _pack_rows(k, keys, head[1], k.constant(0), length)
        for key in k.range(0, length, how.panel):
            source = row_of(keys.after(5), key), keys[7] // 4, length - key, 4, keys[6]
            k.call(pack_panel, key_panels + key * keys[7], *source)
        _pack_rows(k, values, head[2], k.constant(0), length)
        k.fill(row_of(values.after(5), length), zero, (padded_length - length) * values[6])
        for column in k.range(0, width, how.panel):
            rows = k.scratch + values[5] + column * 2
            _interleave(k, value_panels + column * weights[2], rows, values[6], padded_length)

    def times(tile: TileSums, count: Value, rows: Value, right: Value, to: Words) -> None:
        for tall in k.branches(count > unit):
            for column in k.range(0, to[2] // 4, how.panel):
                target = k.scratch + to[0] + column * 4, to[1]
                tile.multiply(how.rows if tall else unit, rows, right + column * tile.depth, target)

    def attend(head: Words, first: Value, count: Value) -> None:
        _pack_rows(k, q, head[0], first, count)
        times(by_keys, count, k.scratch + q[5], key_panels, scores)
        for indices in softmax.groups(count):
            targets = [row_of(weights, i) for i in indices]

            def write(i: int, span: Span, term: Value, targets: list[Value] = targets) -> None:
                span.store(targets[i], rounded(term))

            addends = [mask + head[3] + (first + i) * mask_stride for i in indices]
            found = softmax.exponentials([row_of(scores, i) for i in indices], addends, write)
            for index, factor in zip(indices, found, strict=True):
                k.store(factors, factor, offset=index * 4)
        times(by_values, count, k.scratch + weights[0], value_panels, sums)
        for index in k.range(0, count):
            factor = k.load(factors, FLOAT32, offset=index * 4)
            source, target = row_of(sums, index), out + head[4] + (first + index) * out_stride
            for span in k.spans(width):
                result = softmax.normalised(span.load(source), factor)
                span.store(target, rounded(result) if rounds else result)

    k.fill(k.scratch + weights[0], zero, weights[1] * how.rows)
    units = (queries + unit - 1) // unit
    with by_keys.prepared():
        for task in k.tasks():
            head, share = heads.after(task // shares * 5), task % shares
            with k.when(share.equals(0) | task.equals(k.first)):
                pack_keys_and_values(head)
            start, end = ((units * (share + i) // shares * unit).at_most(queries) for i in range(2))
            for first in k.range(start, end, how.rows):
                attend(head, first, (end - first).at_most(how.rows))
