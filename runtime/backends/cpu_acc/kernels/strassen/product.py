"""The kernel, which takes blocks of rows through strips of weights and combines the products."""

from collections.abc import Sequence

from ...jit import FLOAT32, Code, Int, Value, Words, flushing_kernel, fma, where
from ..epilogue import Epilogue
from .left_sides import PRODUCTS, Scratch, rows_of
from .tiles import FEWEST_ROWS


def _quadrants(products: Sequence[Value]) -> list[list[Value]]:
    m1, m2, m3, m4, m5, m6, m7 = products
    return [[(m1 + m4) + (m7 - m5), m3 + m5], [m2 + m4, (m1 - m2) + (m3 + m6)]]


def _store(
    k: Code,
    memory: Scratch,
    count: Value,
    bias: Value,
    out: tuple[Value, Words],
    residual: tuple[Value, Words],
    epilogue: Epilogue,
) -> None:
    """Combine the seven products into two panels of each row, and add the bias and the residual."""
    lanes, line, pairs = k.isa.lanes, 4 * k.isa.panel, (count + 1) >> 1
    for has_residual in k.branches(residual[0].differs(0)):
        for pair in k.range(0, pairs):
            indices, finished = rows_of(pair, count), []
            targets = [out[0] + out[1][index] for index in indices]
            for start in range(0, line, 4 * lanes):
                places = ((pair + i * pairs) * line + start for i in range(PRODUCTS))
                products = [k.load(memory.products, FLOAT32, lanes, offset=x) for x in places]
                for i, halves in enumerate(_quadrants(products)):
                    length = k.load(memory.lengths + pair * 8, offset=4 * i)
                    for place, total in zip((start, start + line), halves, strict=True):
                        total = fma(total, length, k.load(bias, FLOAT32, lanes, offset=place))
                        if has_residual:
                            source = residual[0] + residual[1][indices[i]]
                            total += k.load(source, FLOAT32, lanes, offset=place)
                        finished.append((targets[i], place, epilogue.clip(total)))
            # Only now, as a row may be its own pair and its own residual.
            for target, place, total in finished:
                k.store(target, total, offset=place)


@flushing_kernel
def strassen_product(
    k: Code,
    pack_pairs: Int,
    multiply_pairs: Int,
    multiply: Int,
    row_count: Int,
    blocks: Int,
    groups: Int,
    a: Words,
    taps: Int,
    chunks: Int,
    half: Int,
    weights: Int,
    panel_bytes: Int,
    strips: Int,
    bias: Int,
    out: Words,
    residual: Words,
    epilogue: Words,
) -> None:
    """out = epilogue(a @ weights + bias + residual), over a depth of `chunks` times two `half`s.

    A task is (block of rows, group of strips), and a strip is two panels. `a`, `out` and `residual`
    are [address, table of the rows' offsets].
    """
    line, depth, ending = 4 * k.isa.panel, 2 * half * chunks, Epilogue(epilogue)
    for task in k.tasks():
        block, group = task // groups, task % groups
        first, end = (row_count * (block + i) // blocks for i in range(2))
        low, high = (strips * (group + i) // groups for i in range(2))
        count, is_packed = end - first, k.variable(0)
        a_rows, out_rows, residual_rows = (Words(k, x[1]).after(first) for x in (a, out, residual))
        with k.when(count >= FEWEST_ROWS):
            is_packed.value = k.call(pack_pairs, k.scratch, a[0], a_rows, count, chunks, half)
        for strip in k.range(low, high):
            panel, left = weights + strip * 2 * panel_bytes, strip * 2 * line
            addend = where(residual[0].equals(0), 0, residual[0] + left)
            with k.when(is_packed.value.differs(0)):
                next_part = weights + low * 2 * panel_bytes + depth * line
                next_panel = where(strip + 1 < high, panel + 2 * panel_bytes, next_part)
                k.call(
                    multiply_pairs,
                    *(k.scratch, count, chunks, half, panel, panel_bytes, next_panel),
                    *(out[0] + left, out_rows),
                )
                memory = Scratch.at(k, k.scratch, (count + 1) >> 1)
                targets, addends = (out[0] + left, out_rows), (addend, residual_rows)
                _store(k, memory, count, bias + left, targets, addends, ending)
                ending.finish(*targets, count, k.constant(2 * k.isa.panel))
            with k.when(is_packed.value.equals(0)):
                for i in k.range(0, 2):
                    k.call(
                        multiply,
                        *(count, a[0], a_rows, taps, 1, depth),
                        *(panel + i * panel_bytes, panel + (i + 1) * panel_bytes, k.isa.panel),
                        *(bias + left + i * line, out[0] + left + i * line, out_rows),
                        where(addend.equals(0), 0, addend + i * line),
                        *(residual_rows, epilogue, 0, depth * line),
                    )
