"""Walks a tree ensemble without branching on the data, several trees at a time."""

from functools import reduce

import numpy as np

from ..jit import Code, DType, Int, Value, Words, kernel
from .selection import rank

TREES_AT_ONCE = 8
"""A step down a tree waits for three loads in a row, so it takes this many to fill a core."""


@kernel
def walk_trees(
    k: Code,
    x: Int,
    row_stride: Int,
    rows: Int,
    block: Int,
    columns: Words,
    column_count: Int,
    nodes: Int,
    roots: Words,
    trees: Int,
    first_targets: Words,
    votes: Int,
    width: Int,
    out: Int,
    targets: Int,
    *,
    dtype: DType,
    lanes: int,
    votes_for_all: bool,
) -> None:
    """Sum the leaves that each row reaches, in the trees' order. A task is `block` rows.

    A node is four unsigned integers as wide as `dtype`: the offset of its feature among `columns`,
    the least rank that goes right, how many ranks do (they may wrap around), and the offset of the
    left child, which the right one follows. A leaf lets no rank through, is its own left child, and
    keeps its number in the second place. `trees` is a multiple of TREES_AT_ONCE.
    """
    item, word = dtype.itemsize, np.dtype(f"u{dtype.itemsize}")

    def field(node: Value, place: int) -> Value:
        return k.load(nodes, word, offset=node + place * item)

    for task in k.tasks():
        first = task * block
        count = (rows - first).at_most(block)
        for row in k.range(0, count):
            for i in k.range(0, column_count):
                value = k.load(x + (first + row) * row_stride + columns[i], dtype)
                k.store(k.scratch, rank(value), offset=(row * column_count + i) * item)
        for span in k.spans(count * targets):
            span.store(out + first * targets * item, k.constant(0, dtype))
        for tree in k.range(0, trees, TREES_AT_ONCE):
            for row in k.range(0, count):
                ranks = k.scratch + row * column_count * item
                walkers = [k.variable(roots[tree + i]) for i in range(TREES_AT_ONCE)]
                going = k.variable(k.constant(1, word))
                for _ in k.repeat(lambda going=going: going.value.differs(0)):  # type: ignore[misc]
                    going.value = k.constant(0, word)
                    for walker in walkers:
                        feature, least, span_of, left = (field(walker.value, i) for i in range(4))
                        seen = k.load(ranks + feature.to(rows.dtype), word)
                        is_right = (seen - least < span_of).to(word)
                        walker.value = (left + is_right * (4 * item)).to(rows.dtype)
                        going.value |= span_of
                leaves = [field(walker.value, 1).to(rows.dtype) for walker in walkers]
                totals = out + (first + row) * targets * item
                for some in [leaves] if votes_for_all else [[leaf] for leaf in leaves]:
                    target = totals if votes_for_all else totals + first_targets[some[0]] * item
                    for span in k.spans(width, lanes):
                        terms = [span.load(votes + leaf * width * item, dtype) for leaf in some]
                        span.store(target, reduce(Value.__add__, terms, span.load(target, dtype)))
