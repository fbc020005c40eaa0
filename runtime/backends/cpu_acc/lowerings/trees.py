"""Tree ensembles that sum their leaves."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Layer, Tensors
from ....graph.forest import Forest, aggregate_of, forest_of, is_bare
from ..jit import FLOAT32, DType
from ..kernels.formulas import identity
from ..kernels.trees import TREES_AT_ONCE, walk_trees
from ..program import Program
from ..view import View
from .rule import Lowering
from .strided import apply, with_dense_rows

Array = NDArray[Any]

_BLOCK_ROWS, _BLOCK_BYTES = 64, 16 << 10
"""A task's rows go through a few trees together, and their features should stay in the L1 cache."""
_CYCLES_A_TREE = 30
_MAX_BRANCHES = 1 << 26
"""So that the offset of every node fits in 32 bits."""


def _ranks(values: Array) -> Array:
    """What the kernels' `rank` gives for values that are not NaN."""
    bits = (values + 0).view(f"i{values.itemsize}")
    return np.asarray(bits ^ ((bits >> 8 * bits.itemsize - 1) & np.iinfo(bits.dtype).max))


def _rank_ranges(forest: Forest, dtype: DType) -> tuple[Array, Array]:
    """Each branch's least rank and its count of ranks. NaN lies where the ranks wrap around."""
    with np.errstate(over="ignore"):
        rounded = forest.bounds.astype(dtype)
    low, high = _ranks(rounded).T
    low, high = low + (rounded < forest.bounds)[:, 0], high - (rounded > forest.bounds)[:, 1]
    nan, is_empty = np.iinfo(low.dtype).max, low > high
    from_nan = forest.takes_nan & (forest.bounds[:, 0] == -np.inf)
    low, high = np.where(from_nan, nan, low), np.where(forest.takes_nan & ~from_nan, nan, high)
    only = np.where(forest.takes_nan, nan, -1)  # no value has the rank -1, which would be -0's
    return np.where(is_empty, only, low), np.where(is_empty, 1, high - low + 1)


def _nodes(forest: Forest, dtype: DType) -> Array:
    """The kernel's nodes: each branch's two children side by side, then the roots.

    Leaves with no votes make the roots a multiple of TREES_AT_ONCE.
    """
    branches, padding = len(forest.children), -len(forest.roots) % TREES_AT_ONCE
    idle = np.full(padding, branches + len(forest.votes))
    held = np.concatenate([forest.children.ravel(), forest.roots, idle])
    nodes = np.zeros((len(held), 4), np.int64)
    nodes[:, 1], nodes[:, 3] = held - branches, np.arange(len(held)) * 4 * dtype.itemsize
    features = np.unique(forest.features, return_inverse=True)[1] * dtype.itemsize
    lefts = np.arange(branches) * 8 * dtype.itemsize
    records = np.stack([features, *_rank_ranges(forest, dtype), lefts], 1)
    nodes[held < branches] = records[held[held < branches]]
    return nodes.astype(f"u{dtype.itemsize}")


def _trees(program: Program, layer: Layer) -> None:
    forest, x = forest_of(layer), with_dense_rows(program, program.view(layer.inputs[0]))
    (rows, _), item, width = x.shape, x.dtype.itemsize, forest.votes.shape[1]
    result = program.output(layer.outputs[0], dense=True)
    out = result if result.dtype == x.dtype else View.dense(result.shape, x.dtype)

    def packed(part: str, make: Any) -> View:
        return program.packed((part, forest, x.dtype), [], make)

    nodes = packed("nodes", lambda: _nodes(forest, x.dtype))
    columns = packed("columns", lambda: np.unique(forest.features) * item)
    row_bytes, first_root = max(1, columns.size) * item, forest.children.size
    block = max(1, min(_BLOCK_ROWS // program.config.threads, _BLOCK_BYTES // row_bytes))
    program.need_scratch(block * row_bytes)
    program.call(
        walk_trees,
        -(-rows // block),
        rows * len(forest.roots) * _CYCLES_A_TREE,
        x=x,
        row_stride=x.strides[0],
        rows=rows,
        block=block,
        columns=columns,
        column_count=columns.size,
        nodes=nodes,
        roots=packed("roots", lambda: np.arange(first_root, nodes.shape[0]) * 4 * item),
        trees=nodes.shape[0] - first_root,
        first_targets=packed("targets", lambda: np.append(forest.first_targets, 0)),
        votes=packed("votes", lambda: _votes(forest, x.dtype)),
        width=width,
        out=out,
        targets=forest.targets,
        dtype=x.dtype,
        lanes=1 if width < 3 else program.isa.lanes * 4 // item,
        votes_for_all=width == forest.targets,
    )
    if out is not result:
        apply(program, identity, result, out)


def _votes(forest: Forest, dtype: DType) -> Array:
    votes = np.where(np.isnan(forest.votes), 0, forest.votes)
    return np.pad(votes, [(0, 1), (0, 0)]).astype(dtype)


def _check(layer: Layer, tensors: Tensors) -> str | None:
    if not is_bare(layer) or aggregate_of(layer) != "SUM":
        return "it only sums the leaves"
    if len(forest_of(layer).children) > _MAX_BRANCHES:
        return f"the trees have more than {_MAX_BRANCHES:,} branches"
    return None


LOWERINGS = dict.fromkeys(
    ("ai.onnx.ml.TreeEnsemble", "ai.onnx.ml.TreeEnsembleRegressor"),
    Lowering(_trees, {FLOAT32, np.dtype("float64")}, check=_check),
)
