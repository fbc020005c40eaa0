"""softmax(scale * q @ k + mask) @ v, with the scores never leaving one core's cache."""

from ..jit import Code, Float, Int, Span, Value, Words, flushing_kernel, fma, where
from .normalisation import exponentials
from .product import pack_panel


@flushing_kernel
def attention(
    k: Code,
    multiply: Int,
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
                *(zeros, to + column * 4, rows, 0, 0, epilogue, 0),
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
                    pack_panel(
                        k, panel, source, (right[1], right[2] - column), (right[3], right[4])
                    )
        count = (queries - first).at_most(block_rows)
        times(keys, count, q + head[0], q_rows.after(first), k.scratch, score_rows)
        following = heads.after((task + blocks).at_most(k.end - 1) // blocks * 5)
        for i in k.range(0, count):
            fetch_token(following, first + i)
            row, addends = k.scratch + score_rows[i], mask + head[3] + (first + i) * mask_stride

            def read(span: Span, row: Value = row, addends: Value = addends) -> Value:
                addend = span.load(addends)
                return where(addend < hides_below, addend, fma(span.load(row), scale, addend))

            _, total = exponentials(k, read, row, length)
            factor, is_void = 1 / total, total.differs(total) & zero_masked_rows.differs(0)
            for span in k.spans(length):
                span.store(row, where(is_void, 0, span.load(row) * factor))
        times(values, count, k.scratch, score_rows, out + head[4], out_rows.after(first))
