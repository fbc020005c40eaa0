"""How a product's rows are cut into blocks, for the caches and for the threads."""

from ....graph.sizes import example, is_below, same
from ..processors import cache_sizes

_ROWS_PER_THREAD = 40
"""With this many, multiplying by a weight takes about as long as fetching it from memory."""
_FEW_QUERIES = 4
"""With no more queries than this, packing the keys and values would cost more than it saves."""


def level_1_budget() -> int:
    """How many bytes of rows a block may have, to stay in that cache as weights go by."""
    return cache_sizes().level_1 * 3 // 8


def level_2_budget() -> int:
    """The same for the second-level cache."""
    return cache_sizes().level_2 * 3 // 8


def is_cached(threads: int, size: int) -> bool:
    """Whether a tensor that was just written is likely to be in the thread's own caches.

    A wrong answer costs a few percent, which is not worth a guard.
    """
    return threads == 1 and example(size) <= cache_sizes().level_2


def has_few_queries(queries: int, keys: int) -> bool:
    """Whether to attend without packing. With as few keys it hardly matters, which saves a plan."""
    if same(queries, keys) and example(queries) > _FEW_QUERIES:
        return False
    return queries <= _FEW_QUERIES


def row_shares(
    threads: int, rows: int, height: int, row_bytes: int, weight_bytes: int, strips: int
) -> int:
    """Among how many threads the rows are divided. It divides `threads`; the rest divide columns.

    With small weights each thread keeps its own rows, which then stay in its cache from layer to
    layer. Otherwise its share of the rows and its share of the weights pass between its caches and
    the others', and the sum is least where the two are alike. `row_bytes` counts a row's operand
    and result. The columns come in `strips`, which must divide about evenly.
    """
    if threads == 1:
        return 1
    fewest = _ROWS_PER_THREAD // (4 if example(weight_bytes) <= cache_sizes().level_2 // 8 else 1)
    is_light = is_below(weight_bytes, cache_sizes().level_2 // 2 + 1)
    if is_light and not is_below(rows, threads * fewest):
        return threads
    for shares in (n for n in range(1, threads) if threads % n == 0):
        groups = threads // shares
        is_even = -(-example(strips) // groups) * groups <= 1.2 * example(strips)
        if is_even and is_below(rows * row_bytes * threads, shares**2 * weight_bytes + 1):
            return shares
        if is_below(rows, shares * height + 1):
            return shares
    return threads
