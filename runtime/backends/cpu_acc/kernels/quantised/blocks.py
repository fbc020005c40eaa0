"""Products of float32 rows and weights of 4 or 8 bits that are quantised in blocks.

A panel of weights is a run of blocks. A block has a scale for each of the panel's columns, then an
offset for each, then rows of 32-bit words. A word holds one column's next values, the earliest in
its low bits, and a weight is `value * scale + offset`.
"""

from ...jit import FLOAT32, INT32, Code, Int, Value, Words, fma, kernel, where
from ..epilogue import Epilogue

_SETS = 4
"""Sums that run side by side for each vector, as an addition waits for the one before it."""
_AHEAD_BYTES = 1024


def _values(word: Value, bits: int) -> list[Value]:
    """The values in a vector of words, as floats."""
    return [((word >> shift) & ((1 << bits) - 1)).to(FLOAT32) for shift in range(0, 32, bits)]


def _vectors(k: Code, address: Value, line: int = 0) -> list[Value]:
    """One value for each column of a panel, from line number `line` after an address."""
    places = range(line * k.isa.panel, (line + 1) * k.isa.panel, k.isa.lanes)
    return [k.load(address, FLOAT32, k.isa.lanes, offset=4 * place) for place in places]


@kernel
def few_rows_by_blocks(
    k: Code,
    x: Words,
    row_count: Int,
    depth: Int,
    weights: Int,
    panel_bytes: Int,
    block_size: Int,
    columns: Int,
    bias: Int,
    out: Words,
    residual: Words,
    epilogue: Words,
    *,
    bits: int,
) -> None:
    """Multiply each row by the weights as they are unpacked. A task is a panel.

    `x`, `out` and `residual` are [address, table of the rows' offsets]. For each row the scratch
    holds its values, padded to whole blocks, and then the sum of each block.
    """
    isa, ending, per_word = k.isa, Epilogue(epilogue), 32 // bits
    blocks, zero = (depth + block_size - 1) // block_size, k.constant(0, FLOAT32, k.isa.lanes)
    sums_at = blocks * block_size * 4
    row_bytes = sums_at + blocks * 4
    for row in k.range(0, row_count):
        copy = k.scratch + row * row_bytes
        for span in k.spans(block_size):
            span.store(copy + sums_at - block_size * 4, zero)
        k.copy(copy, x[0] + Words(k, x[1])[row], depth * 4)
        for block in k.range(0, blocks):
            total = k.variable(zero)
            for span in k.spans(block_size):
                total.value += span.load(copy + block * block_size * 4)
            whole = k.reduce_lanes(total.value, Value.__add__).lane(0)
            k.store(copy + sums_at, whole, offset=block * 4)

    for panel in k.tasks():
        left, count = panel * (4 * isa.panel), (columns - panel * isa.panel).at_most(isa.panel)
        for row in k.range(0, row_count):
            totals = [k.variable(start) for start in _vectors(k, bias + left)]
            source, copy = k.variable(weights + panel * panel_bytes), k.scratch + row * row_bytes
            for block in k.range(0, blocks):
                head, start = source.value, copy + block * block_size * 4
                source.value += 8 * isa.panel
                for line in range(0, 8 * isa.panel, 64):
                    k.prefetch(head, _AHEAD_BYTES + line)
                sets = [[k.variable(zero) for _ in totals] for _ in range(_SETS)]
                for place in k.range(start, start + block_size * 4, 4 * per_word):
                    for line in range(0, 4 * isa.panel, 64):
                        k.prefetch(source.value, _AHEAD_BYTES + line)
                    words = [_values(x.view(INT32), bits) for x in _vectors(k, source.value)]
                    for i in range(per_word):
                        factor = k.load(place, offset=4 * i)
                        for each, values in zip(sets[i % _SETS], words, strict=True):
                            each.value = fma(values[i], factor, each.value)
                    source.value += 4 * isa.panel
                block_sum = k.load(copy + sums_at, offset=block * 4)
                scales, offsets = _vectors(k, head), _vectors(k, head, 1)
                for j, total in enumerate(totals):
                    a, b, c, d = (each[j].value for each in sets)
                    total.value += fma((a + b) + (c + d), scales[j], offsets[j] * block_sum)
            target = out[0] + left + Words(k, out[1])[row]
            for j, total in enumerate(totals):
                mask, offset = k.mask(count - j * isa.lanes, isa.lanes), 4 * j * isa.lanes
                with k.when(residual[0].differs(0)):
                    addend = residual[0] + left + Words(k, residual[1])[row]
                    total.value += k.load(addend, FLOAT32, isa.lanes, offset=offset, mask=mask)
                k.store(target, ending.clip(total.value), offset=offset, mask=mask)
        ending.finish(out[0] + left, Words(k, out[1]), row_count, count)


@kernel
def many_rows_by_blocks(
    k: Code,
    multiply: Int,
    x: Words,
    row_count: Int,
    block_rows: Int,
    taps: Int,
    depth: Int,
    weights: Int,
    panel_bytes: Int,
    block_size: Int,
    columns: Int,
    bias: Int,
    out: Words,
    residual: Words,
    epilogue: Words,
    *,
    bits: int,
) -> None:
    """Unpack a panel into the scratch and multiply by that. A task is (block of rows, panel)."""
    isa, per_word = k.isa, 32 // bits
    blocks, line_bytes = (depth + block_size - 1) // block_size, 4 * isa.panel
    for group, members in k.grouped_tasks((columns + isa.panel - 1) // isa.panel):
        row = group * block_rows
        for panel in members:
            source, left = k.variable(weights + panel * panel_bytes), panel * line_bytes
            for block in k.range(0, blocks):
                scales, offsets = _vectors(k, source.value), _vectors(k, source.value, 1)
                source.value += 2 * line_bytes
                start = k.scratch + block * block_size * line_bytes
                for target in k.range(
                    start, start + block_size * line_bytes, per_word * line_bytes
                ):
                    for j, word in enumerate(_vectors(k, source.value)):
                        for i, value in enumerate(_values(word.view(INT32), bits)):
                            place = i * line_bytes + 4 * j * isa.lanes
                            k.store(target, fma(value, scales[j], offsets[j]), offset=place)
                    source.value += line_bytes
            k.call(
                multiply,
                *((row_count - row).at_most(block_rows), x[0], x[1] + row * 8, taps, 1, depth),
                *(k.scratch, source.value, (columns - panel * isa.panel).at_most(isa.panel)),
                *(bias + left, out[0] + left, out[1] + row * 8),
                where(residual[0].equals(0), 0, residual[0] + left),
                *(residual[1] + row * 8, epilogue, 0, panel_bytes),
            )
