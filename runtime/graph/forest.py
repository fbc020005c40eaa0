"""Reads the attributes of a tree ensemble into arrays, in one form for all its versions."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ..limits import MAX_WEIGHT_EXPANSION, SPARE_BYTES
from .layer import Layer

Array = NDArray[Any]

_MODES = [f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")]
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER = range(7)
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
"""In the order of TreeEnsemble's numbers for them."""


@dataclass(frozen=True, slots=True, eq=False)
class Forest:
    """Trees whose every branch asks whether a feature lies in a closed interval.

    Nodes are numbered branches first, then leaves.
    """

    roots: Array
    features: Array
    bounds: Array
    """[branches, 2] in float64."""
    takes_nan: Array
    """Whether NaN counts as inside. If so, the interval is empty or reaches an infinity."""
    children: Array
    """[branches, 2]: where to go from outside the interval, and from inside."""
    first_targets: Array
    votes: Array
    """[leaves, width]: a leaf's weights for consecutive targets, from its first; NaN for none."""
    targets: int

    @property
    def columns(self) -> int:
        """How many features an input must have."""
        return int(self.features.max(initial=-1)) + 1


def aggregate_of(layer: Layer) -> str:
    """How the layer combines its trees: one of AGGREGATES."""
    given = layer.attributes.get("aggregate_function", "SUM")
    name = dict(enumerate(AGGREGATES)).get(given, given)
    if name not in AGGREGATES:
        raise ValueError(f"there is no aggregate_function {given!r}")
    return str(name)


def is_bare(layer: Layer) -> bool:
    """Whether an ensemble only combines its leaves. `passes.classical` makes every one so."""
    extras = {"base_values", "base_values_as_tensor", "post_transform"}
    return extras.isdisjoint(layer.attributes) and aggregate_of(layer) != "AVERAGE"


_FORESTS: WeakKeyDictionary[Layer, Forest] = WeakKeyDictionary()


def forest_of(layer: Layer) -> Forest:
    """The trees of a TreeEnsemble or TreeEnsembleRegressor. Raises ValueError for unsound ones."""
    if layer not in _FORESTS:
        _FORESTS[layer] = (_numbered if layer.op == "TreeEnsemble" else _named)(layer)
    return _FORESTS[layer]


def listed(layer: Layer, name: str, dtype: Any = np.int64, size: int | None = None) -> Array:
    """An attribute's values, given as a list or as a tensor."""
    given = layer.attributes.get(f"{name}_as_tensor", layer.attributes.get(name, ()))
    values = np.asarray(given, dtype).ravel()
    if size not in (None, len(values)):
        raise ValueError(f"{name} has {len(values)} values, and must have {size}")
    return values


def _named(layer: Layer) -> Forest:
    """Read the older form, in which a node is named by its tree's id and its own."""
    trees = listed(layer, "nodes_treeids")
    ids, size = listed(layer, "nodes_nodeids", size=len(trees)), len(trees)
    codes = {name: code for code, name in enumerate(("LEAF", *_MODES[:_MEMBER]), -1)}
    modes = np.array([codes.get(name, _MEMBER) for name in layer.attributes["nodes_modes"]])
    if len(modes) != size or not size or (modes == _MEMBER).any():
        raise ValueError(f"nodes_modes must give each node one of {', '.join(codes)}")
    is_branch = modes >= 0
    branches = int(is_branch.sum())
    numbers = np.where(is_branch, is_branch.cumsum(), branches + (~is_branch).cumsum()) - 1
    keys = (trees << 32) + ids
    order = keys.argsort(kind="stable")

    def find(of_trees: Array, nodes: Array) -> Array:
        wanted = (of_trees << 32) + nodes
        found = order[keys.searchsorted(wanted, sorter=order).clip(0, size - 1)]
        if (absent := np.flatnonzero(keys[found] != wanted)).size:
            raise ValueError(f"tree {of_trees[absent[0]]} has no node {nodes[absent[0]]}")
        return np.asarray(numbers[found])

    def column(name: str, dtype: Any = np.int64) -> Array:
        return listed(layer, f"nodes_{name}", dtype, size)[is_branch]

    children = [find(trees[is_branch], column(f"{side}nodeids")) for side in ("false", "true")]
    targets = listed(layer, "target_ids")
    voters = find(*(listed(layer, f"target_{x}ids", size=len(targets)) for x in ("tree", "node")))
    weights = listed(layer, "target_weights", float, len(targets))
    counted = voters >= branches  # old converters also give weights to branches
    return _forest(
        layer,
        numbers[np.sort(np.unique(trees, return_index=True)[1])],
        (column("featureids"), modes[is_branch], column("values", float)),
        _tracks(layer, size)[is_branch],
        np.stack(children, 1),
        (size - branches, voters[counted] - branches, targets[counted], weights[counted]),
    )


def _numbered(layer: Layer) -> Forest:
    """Read TreeEnsemble, which numbers its branches and its leaves apart."""
    modes, targets = listed(layer, "nodes_modes"), listed(layer, "leaf_targetids")
    size, leaves = len(modes), len(targets)
    _check_range("nodes_modes", modes, len(_MODES))
    _check_range("tree_roots", roots := listed(layer, "tree_roots"), size)
    children = []
    for side in ("false", "true"):
        nodes = listed(layer, f"nodes_{side}nodeids", size=size)
        is_leaf = listed(layer, f"nodes_{side}leafs", bool, size)
        _check_range(f"nodes_{side}nodeids", nodes, np.where(is_leaf, leaves, size))
        children.append(nodes + size * is_leaf)
    splits = listed(layer, "nodes_splits", float, size)
    return _forest(
        layer,
        roots,
        (listed(layer, "nodes_featureids", size=size), modes, splits),
        _tracks(layer, size),
        np.stack(children, 1),
        (leaves, np.arange(leaves), targets, listed(layer, "leaf_weights", float, leaves)),
    )


def _tracks(layer: Layer, size: int) -> Array:
    """Whether each node sends NaN to its true side."""
    given = listed(layer, "nodes_missing_value_tracks_true", bool)[:size]
    return np.pad(given, (0, size - len(given)))


def _check_range(name: str, values: Array, end: Any) -> None:
    if (wrong := values[(values < 0) | (values >= end)]).size:
        raise ValueError(f"{name} has {wrong[0]}, which is out of range")


def _forest(
    layer: Layer,
    roots: Array,
    tests: tuple[Array, Array, Array],
    tracks: Array,
    children: Array,
    ballots: tuple[int, Array, Array, Array],
) -> Forest:
    """Turn each test (feature, mode, value) into an interval, and the votes into a table.

    `tracks` says which branches send NaN to their true side. `ballots` has the number of leaves,
    and then the leaf, the target and the weight of each vote.
    """
    (features, modes, values), size = tests, len(children)
    _check_range("nodes_featureids", features, 1 << 31)
    _check_acyclic(children)
    low = np.where(modes == _GT, np.nextafter(values, np.inf), values)
    high = np.where(modes == _LT, np.nextafter(values, -np.inf), values)
    low[np.isin(modes, (_LEQ, _LT))], high[np.isin(modes, (_GTE, _GT))] = -np.inf, np.inf
    is_void = ((modes == _LT) & (values == -np.inf)) | ((modes == _GT) & (values == np.inf))
    bounds = np.where(is_void[:, None], np.nan, np.stack([low, high], 1))
    children = np.where((modes == _NEQ)[:, None], children[:, ::-1], children)
    tracks = tracks & (modes != _NEQ)

    # A test for a set of values, or for one value or NaN, becomes a chain of tests for one each.
    chained = np.flatnonzero((modes == _MEMBER) | ((modes == _EQ) & tracks))
    members = listed(layer, "membership_values", float)
    sets = iter(np.split(members, np.flatnonzero(np.isnan(members)) + 1))
    links: list[tuple[int, float, int]] = []
    children[children >= size] -= size + ballots[0]  # leaves count from the end for now
    roots = np.where(roots >= size, roots - size - ballots[0], roots)
    for node in chained.tolist():
        wanted = next(sets, members[:0]) if modes[node] == _MEMBER else values[node : node + 1]
        for value in wanted[~np.isnan(wanted)].tolist():
            links.append((node, value, children[node, 0]))
            children[node, 0] = size + len(links) - 1
        bounds[node] = np.nan
    added = np.array(links).reshape(-1, 3)
    owners, otherwise = added[:, 0].astype(np.int64), added[:, 2].astype(np.int64)
    children = np.concatenate([children, np.stack([otherwise, children[owners, 1]], 1)])
    bounds = np.concatenate([bounds, added[:, [1, 1]]])
    bounds[np.isnan(bounds).any(1)] = np.inf, -np.inf
    nodes, targets = len(children) + ballots[0], layer.attributes.get("n_targets", 1)
    return Forest(
        roots % nodes,
        np.concatenate([features, features[owners]]),
        bounds,
        np.pad(tracks, (0, len(links))),
        children % nodes,
        *_votes(aggregate_of(layer), targets, *ballots),
        targets,
    )


def _check_acyclic(children: Array) -> None:
    """Take away, level by level, the branches that no other leads to. None may be left."""
    size = len(children)
    parents = np.bincount(children[children < size], minlength=size)
    level = np.flatnonzero(parents == 0)
    while level.size:
        below = children[level]
        below = below[below < size]
        np.subtract.at(parents, below, 1)
        level = np.unique(below[parents[below] == 0])
    if parents.any():
        raise ValueError("a branch of a tree leads back to itself")


def _votes(
    aggregate: str, count: int, leaves: int, voters: Array, targets: Array, weights: Array
) -> tuple[Array, Array]:
    """Each leaf's first target, and the table of weights that `Forest.votes` describes."""
    if count < 1:
        raise ValueError(f"it has {count} targets")
    _check_range("a leaf's target", targets, count)
    firsts = np.full(leaves, count)
    np.minimum.at(firsts, voters, targets)
    width = int((targets - firsts[voters]).max(initial=0)) + 1
    if 8 * leaves * width > SPARE_BYTES + 8 * MAX_WEIGHT_EXPANSION * len(weights):
        raise ValueError(f"its {leaves:,} leaves each vote for few of {width:,} targets")
    firsts = np.minimum(firsts, count - width)
    places, votes = voters * width + targets - firsts[voters], np.full(leaves * width, np.nan)
    if aggregate in ("MIN", "MAX"):
        (np.fmin if aggregate == "MIN" else np.fmax).at(votes, places, weights)
    else:
        votes[places] = np.bincount(places, weights)[places]
    return firsts, votes.reshape(leaves, width)
