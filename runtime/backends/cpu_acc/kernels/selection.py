"""TopK and non-maximum suppression. Both keep a heap of keys that hold a value and its place."""

import numpy as np

from ..jit import (
    FLOAT32,
    INT32,
    INT64,
    Code,
    DType,
    Float,
    Int,
    Value,
    Words,
    kernel,
    routine,
    where,
)

_PLACE = (1 << 32) - 1
"""A key's low half. Its high half is the value's rank, so the least key is the first to go."""


def rank(x: Value) -> Value:
    """An integer in the order of the values, with NaN above all. It is int32 but for float64."""
    if x.dtype.kind != "f":
        return x.to(INT32)
    bits = (x + 0).view(INT32 if x.dtype == FLOAT32 else INT64)  # -0 becomes 0
    top = np.iinfo(bits.dtype).max
    return where(x.equals(x), bits ^ ((bits >> top.bit_length()) & top), top)


def _sink(k: Code, heap: Words, size: Value, start: Value | int, key: Value) -> None:
    """Put `key` at `start` in a heap with its least key on top, and let it sink into place."""
    at, end = k.variable(start), k.variable(size)
    for _ in k.repeat(lambda: 2 * at.value + 1 < end.value):
        left = 2 * at.value + 1
        right = (left + 1).at_most(size - 1)
        child = where(heap[right] < heap[left], right, left)
        for sinks in k.branches(heap[child] < key):
            if sinks:
                heap[at.value] = heap[child]
                at.value = child
            else:
                end.value = k.constant(0)
    heap[at.value] = key


def _heapify(k: Code, heap: Words, size: Value) -> None:
    for i in k.range(0, size >> 1):
        parent = (size >> 1) - 1 - i
        _sink(k, heap, size, parent, heap[parent])


def _pop(k: Code, heap: Words, size: Value) -> Value:
    """Take the least key from a heap that had `size`."""
    least = heap[0]
    _sink(k, heap, size - 1, 0, heap[size - 1])
    return least


def _any(k: Code, flags: Value) -> Value:
    return k.reduce_lanes(flags.to(INT32), Value.__or__).lane(0).differs(0)


@kernel
def top_k(
    k: Code, x: Int, values: Int, places: Int, size: Int, count: Int, *, largest: bool, dtype: DType
) -> None:
    """The `count` best of each dense row, in order; of equals, the earlier. A task is a row."""
    heap, item, lanes = Words(k, k.scratch), dtype.itemsize, k.isa.lanes

    def merit(value: Value) -> Value:
        return rank(value) if largest else ~rank(value)

    for task in k.tasks():
        row = x + task * size * item

        def key(i: Value, row: Value = row) -> Value:
            return (merit(k.load(row, dtype, offset=i * item)).to(INT64) << 32) | (_PLACE - i)

        for i in k.range(0, count):
            heap[i] = key(i)
        _heapify(k, heap, count)
        for start in k.range(count, size, lanes):
            end = (start + lanes).at_most(size)
            some = k.load(row, dtype, lanes, offset=start * item, mask=k.mask(end - start, lanes))
            with k.when(_any(k, merit(some) > (heap[0] >> 32).to(INT32))):
                for i in k.range(start, end):
                    with k.when(key(i) > heap[0]):
                        _sink(k, heap, count, 0, key(i))
        for taken in k.range(0, count):
            place = _PLACE - (_pop(k, heap, count - taken) & _PLACE)
            target = task * count + count - 1 - taken
            k.store(places, place, offset=target * 8)
            k.store(values, k.load(row, dtype, offset=place * item), offset=target * item)


def _corners(k: Code, box: Value, centred: Value) -> list[Value]:
    """A box's two low and two high edges, and its area."""
    a, b, c, d = (k.load(box, offset=4 * i) for i in range(4))
    pairs, is_centred = ((a, c), (b, d)), centred.differs(0)
    low = [where(is_centred, p - q / 2, p.at_most(q)) for p, q in pairs]
    high = [where(is_centred, p + q / 2, p.at_least(q)) for p, q in pairs]
    return [*low, *high, (high[0] - low[0]) * (high[1] - low[1])]


def _overlaps(box: list[Value], others: list[Value], limit: Value) -> Value:
    """Whether the box's intersection over union with each of the others is above the limit."""
    tall, wide = (others[i + 2].at_most(box[i + 2]) - others[i].at_least(box[i]) for i in (0, 1))
    shared = tall.at_least(0) * wide.at_least(0)
    return (shared > 0) & (shared / (others[4] + box[4] - shared) > limit)


@routine
def suppress(
    k: Code,
    boxes: Int,
    scores: Int,
    batches: Int,
    classes: Int,
    size: Int,
    most: Int,
    centred: Int,
    heap: Words,
    kept: Int,
    out: Words,
    limit: Float,
    floor: Float,
) -> None:
    """Write (batch, class, box) for each box that stays, and give their number.

    A score must be above `floor`, unless that is NaN. `heap` has room for `size` keys, and `kept`
    for five rows of `most` floats.
    """
    total, lanes = k.variable(0), k.isa.lanes
    for group in k.range(0, batches * classes):
        row, waiting, count = scores + group * size * 4, k.variable(0), k.variable(0)

        def passes(score: Value) -> Value:
            return (score > floor) | floor.differs(floor).splat(score.lanes)

        for span in k.spans(size):
            with k.when(_any(k, passes(span.load(row, fill=-np.inf)))):
                for i in k.range(span.index, (span.index + lanes).at_most(size)):
                    score = k.load(row, offset=i * 4)
                    heap[waiting.value] = ((~rank(score)).to(INT64) << 32) | i
                    waiting.value += passes(score).to(INT64)
        _heapify(k, heap, waiting.value)
        for _ in k.repeat(lambda a=waiting, b=count: (a.value > 0) & (b.value < most)):  # type: ignore[misc]
            place = _pop(k, heap, waiting.value) & _PLACE
            waiting.value -= 1
            box = _corners(k, boxes + (group // classes * size + place) * 16, centred)
            seen, is_free = k.variable(0), k.variable(k.constant(1) > 0)
            for _ in k.repeat(lambda a=seen, b=is_free, c=count: (a.value < c.value) & b.value):  # type: ignore[misc]
                mask = k.mask((count.value - seen.value).at_most(lanes), lanes)
                others = [
                    k.load(kept, FLOAT32, lanes, offset=(i * most + seen.value) * 4, mask=mask)
                    for i in range(5)
                ]
                is_free.value = ~_any(k, _overlaps(box, others, limit))
                seen.value += lanes
            with k.when(is_free.value):
                for slot, part in enumerate(box):
                    k.store(kept, part, offset=(slot * most + count.value) * 4)
                for slot, index in enumerate((group // classes, group % classes, place)):
                    out[3 * total.value + slot] = index
                count.value += 1
                total.value += 1
    k.return_value(total.value)
