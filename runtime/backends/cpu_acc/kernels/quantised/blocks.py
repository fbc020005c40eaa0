"""Products of float32 rows and weights of 4 or 8 bits that are quantised in blocks.

A panel of weights is a run of blocks. A block has a scale for each of the panel's columns, then an
offset for each, then rows of 32-bit words. A word holds one column's next values, the earliest in
its low bits, and a weight is `value * scale + offset`.
"""

from typing import Any, NamedTuple

from ...jit import FLOAT32, INT32, Code, Int, Value, Words, fma, kernel, where
from ..epilogue import Epilogue

_SETS = 4
"""Sums that run side by side for each vector, as an addition waits for the one before it."""
_AHEAD_BYTES = 1024


class Operands(NamedTuple):
    """The table that both kernels take. Each `_rows` is a table of the rows' offsets."""

    x: Any
    x_rows: Any
    out: Any
    out_rows: Any
    residual: Any
    residual_rows: Any
    row_count: Any
    depth: Any
    columns: Any
    block_size: Any
    weights: Any
    panel_bytes: Any
    bias: Any
    epilogue: Any

    @classmethod
    def read(cls, table: Words) -> "Operands":
        return cls(*(table[i] for i in range(len(cls._fields))))


def _values(word: Value, bits: int) -> list[Value]:
    """The values in a vector of words, as floats."""
    return [((word >> shift) & ((1 << bits) - 1)).to(FLOAT32) for shift in range(0, 32, bits)]


def _vectors(k: Code, address: Value, line: int = 0) -> list[Value]:
    """One value for each column of a panel, from line number `line` after an address."""
    places = range(line * k.isa.panel, (line + 1) * k.isa.panel, k.isa.lanes)
    return [k.load(address, FLOAT32, k.isa.lanes, offset=4 * place) for place in places]


@kernel
def few_rows_by_blocks(k: Code, operands: Words, *, bits: int) -> None:
    """Multiply each row by the weights as they are unpacked. A task is a panel.

    For each row the scratch holds its values, padded to whole blocks, and then each block's sum.
    """
    p = Operands.read(operands)
    isa, ending, per_word = k.isa, Epilogue(Words(k, p.epilogue)), 32 // bits
    blocks, zero = (p.depth + p.block_size - 1) // p.block_size, k.constant(0, FLOAT32, k.isa.lanes)
    sums_at = blocks * p.block_size * 4
    row_bytes = sums_at + blocks * 4
    for row in k.range(0, p.row_count):
        copy = k.scratch + row * row_bytes
        for span in k.spans(p.block_size):
            span.store(copy + sums_at - p.block_size * 4, zero)
        k.copy(copy, p.x + Words(k, p.x_rows)[row], p.depth * 4)
        for block in k.range(0, blocks):
            total = k.variable(zero)
            for span in k.spans(p.block_size):
                total.value += span.load(copy + block * p.block_size * 4)
            whole = k.reduce_lanes(total.value, Value.__add__).lane(0)
            k.store(copy + sums_at, whole, offset=block * 4)

    for panel in k.tasks():
        left, count = panel * (4 * isa.panel), (p.columns - panel * isa.panel).at_most(isa.panel)
        for row in k.range(0, p.row_count):
            totals = [k.variable(start) for start in _vectors(k, p.bias + left)]
            source = k.variable(p.weights + panel * p.panel_bytes)
            copy = k.scratch + row * row_bytes
            for block in k.range(0, blocks):
                head, start = source.value, copy + block * p.block_size * 4
                source.value += 8 * isa.panel
                for line in range(0, 8 * isa.panel, 64):
                    k.prefetch(head, _AHEAD_BYTES + line)
                sets = [[k.variable(zero) for _ in totals] for _ in range(_SETS)]
                for place in k.range(start, start + p.block_size * 4, 4 * per_word):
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
            target = p.out + left + Words(k, p.out_rows)[row]
            for j, total in enumerate(totals):
                mask, offset = k.mask(count - j * isa.lanes, isa.lanes), 4 * j * isa.lanes
                with k.when(p.residual.differs(0)):
                    addend = p.residual + left + Words(k, p.residual_rows)[row]
                    total.value += k.load(addend, FLOAT32, isa.lanes, offset=offset, mask=mask)
                k.store(target, ending.clip(total.value), offset=offset, mask=mask)
        ending.finish(p.out + left, Words(k, p.out_rows), p.row_count, count)


@kernel
def many_rows_by_blocks(
    k: Code, operands: Words, multiply: Int, block_rows: Int, taps: Int, *, bits: int
) -> None:
    """Unpack a panel into the scratch and multiply by that. A task is (block of rows, panel)."""
    p, isa, per_word = Operands.read(operands), k.isa, 32 // bits
    blocks, line_bytes = (p.depth + p.block_size - 1) // p.block_size, 4 * isa.panel
    for group, members in k.grouped_tasks((p.columns + isa.panel - 1) // isa.panel):
        row = group * block_rows
        count = (p.row_count - row).at_most(block_rows)
        for panel in members:
            source, left = k.variable(p.weights + panel * p.panel_bytes), panel * line_bytes
            for block in k.range(0, blocks):
                scales, offsets = _vectors(k, source.value), _vectors(k, source.value, 1)
                source.value += 2 * line_bytes
                start = k.scratch + block * p.block_size * line_bytes
                for target in k.range(
                    start, start + p.block_size * line_bytes, per_word * line_bytes
                ):
                    for j, word in enumerate(_vectors(k, source.value)):
                        for i, value in enumerate(_values(word.view(INT32), bits)):
                            place = i * line_bytes + 4 * j * isa.lanes
                            k.store(target, fma(value, scales[j], offsets[j]), offset=place)
                    source.value += line_bytes
            k.call(
                multiply,
                *(count, p.x, p.x_rows + row * 8, taps, 1, p.depth),
                *(k.scratch, source.value, (p.columns - panel * isa.panel).at_most(isa.panel)),
                *(p.bias + left, p.out + left, p.out_rows + row * 8),
                where(p.residual.equals(0), 0, p.residual + left),
                *(p.residual_rows + row * 8, p.epilogue, 0, p.panel_bytes),
            )
