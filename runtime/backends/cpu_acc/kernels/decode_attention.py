"""Attention for a few queries, as in decoding. It reads the keys and values where they lie."""

from collections.abc import Sequence

from ..jit import FLOAT32, Code, Float, Int, Span, Value, Words, fma, kernel, where
from .normalisation import exponentials


@kernel
def decode_attention(
    k: Code,
    heads: Words,
    queries: Int,
    length: Int,
    depth: Int,
    width: Int,
    q: Words,
    keys: Words,
    values: Words,
    mask: Words,
    out: Words,
    scale: Float,
    hides_below: Float,
    zero_masked_rows: Int,
    *,
    vectors: int,
) -> None:
    """Compute attention for one query a task: (head, query).

    Each operand is [address, stride between tokens], and each head has an offset into the five.
    A key has `depth` values, in whole vectors. A value has `width`, in blocks of `vectors` vectors.
    The scratch holds the scores, rounded up to a vector.
    """
    lanes = k.isa.lanes
    zero = k.constant(0, FLOAT32, lanes)
    for task in k.tasks():
        head, token = heads.after(task // queries * 5), task % queries
        query, addends = q[0] + head[0] + token * q[1], mask[0] + head[3] + token * mask[1]
        first_key, key_stride = keys[0] + head[1], keys[1]
        for first in k.range(0, length, lanes):
            rows = [first_key + (first + i).at_most(length - 1) * key_stride for i in range(lanes)]
            dots = [k.variable(zero) for _ in rows]
            for offset in k.range(0, depth * 4, lanes * 4):
                left = k.load(query, FLOAT32, lanes, offset=offset)
                for dot, row in zip(dots, rows, strict=True):
                    dot.value = fma(left, k.load(row, FLOAT32, lanes, offset=offset), dot.value)
            k.store(k.scratch, _sums([dot.value for dot in dots]), offset=first * 4)

        def read(span: Span, addends: Value = addends) -> Value:
            addend = span.load(addends)
            return where(addend < hides_below, addend, fma(span.load(k.scratch), scale, addend))

        _, total = exponentials(k, read, k.scratch, length)
        is_void = total.differs(total) & zero_masked_rows.differs(0)
        target, value_stride = out[0] + head[4] + token * out[1], values[1]
        for offset in k.range(0, width * 4, vectors * lanes * 4):
            sums, first_value = [k.variable(zero) for _ in range(vectors)], values[0] + head[2]
            for index in k.range(0, length):
                weight = k.load(k.scratch, offset=index * 4)
                row = first_value + offset + index * value_stride
                for i, each in enumerate(sums):
                    value = k.load(row, FLOAT32, lanes, offset=i * lanes * 4)
                    each.value = fma(value, weight, each.value)
            for i, each in enumerate(sums):
                result = where(is_void, 0, each.value / total)
                k.store(target + offset, result, offset=i * lanes * 4)


def _sums(vectors: Sequence[Value]) -> Value:
    """A vector of the sums of as many vectors as it has lanes."""
    lanes, distance = len(vectors), 1
    while len(vectors) > 1:
        # Lanes with the bit `distance` clear go on with the first of a pair, the rest the second.
        kept = [i + lanes if i & distance else i for i in range(lanes)]
        crossed = [pick ^ distance for pick in kept]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(kept, b) + a.shuffle(crossed, b) for a, b in pairs]
        distance *= 2
    return vectors[0]
