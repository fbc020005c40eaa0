"""Tree ensembles and support vector machines, in the bare forms that `passes.classical` leaves."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...graph import Layer
from ...graph.forest import Forest, aggregate_of, forest_of, is_bare, listed
from ..layerwise import Workload
from .functions import sigmoid
from .kernel import Array, Kernels, widened

_WALKS_AT_ONCE = 1 << 18
"""Rows times trees times votes in one pass, which bounds the scratch memory."""


def _leaves(forest: Forest, x: Array) -> Array:
    """The leaf that each row reaches in each tree, as [trees, rows]."""
    branches, (low, high) = len(forest.children), forest.bounds.T
    nodes, starts = forest.roots.repeat(len(x)), np.arange(len(x)) * x.shape[1]
    starts, walking = np.tile(starts, len(forest.roots)), np.flatnonzero(nodes < branches)
    while walking.size:
        at = nodes[walking]
        values = x.take(starts[walking] + forest.features[at])
        inside = (low[at] <= values) & (values <= high[at])
        inside |= np.isnan(values) & forest.takes_nan[at]
        nodes[walking] = at = forest.children.take(2 * at + inside)
        walking = walking[at < branches]
    return nodes.reshape(len(forest.roots), len(x)) - branches


def _trees(layer: Layer) -> Workload | None:
    if not is_bare(layer):
        return None
    forest, aggregate = forest_of(layer), aggregate_of(layer)
    combine: np.ufunc = {"MIN": np.fmin, "MAX": np.fmax}.get(aggregate, np.add)
    absent, width = 0 if aggregate == "SUM" else np.nan, forest.votes.shape[1]
    step = max(1, _WALKS_AT_ONCE // max(1, len(forest.roots) * width))

    def run(x: Array) -> Array:
        if x.shape[1] < forest.columns:
            raise ValueError(
                f"the trees read {forest.columns} features, and a row has {x.shape[1]}"
            )
        y = np.full((len(x), forest.targets), absent, widened(x).dtype)
        for start in range(0, len(x), step):
            leaves = _leaves(forest, np.ascontiguousarray(x[start : start + step], y.dtype))
            votes = forest.votes[leaves].astype(y.dtype)
            rows = np.arange(start, start + leaves.shape[1]) * forest.targets
            places = (rows + forest.first_targets[leaves])[..., None] + np.arange(width)
            combine.at(y.ravel(), places.ravel(), np.where(votes == votes, votes, absent).ravel())
        return np.where(y == y, y, 0).astype(x.dtype if layer.op == "TreeEnsemble" else np.float32)

    return run


def _similarities(layer: Layer, vectors: Array) -> Callable[[Array], Any]:
    """The function that gives the SVM's kernel between each row and each of `vectors`."""
    gamma, shift, degree = layer.attributes.get("kernel_params") or (0, 0, 0)
    lengths = np.square(vectors).sum(1)
    kinds: dict[str, Callable[[Array, Array], Any]] = {
        "LINEAR": lambda x, dots: dots,
        "POLY": lambda x, dots: (gamma * dots + shift) ** degree,
        "RBF": lambda x, dots: np.exp(gamma * (2 * dots - lengths - np.square(x).sum(1)[:, None])),
        "SIGMOID": lambda x, dots: np.tanh(gamma * dots + shift),
    }
    if (kind := layer.attributes.get("kernel_type", "LINEAR")) not in kinds:
        raise ValueError(f"there is no kernel_type {kind!r}")
    return lambda x: kinds[kind](x.astype(float), x @ vectors.T)


def _svm_regressor(layer: Layer) -> Workload:
    weights, rho = listed(layer, "coefficients", float), listed(layer, "rho", float)[:1]
    count = layer.attributes.get("n_supports", 0)
    vectors = listed(layer, "support_vectors", float).reshape(count, -1) if count else None
    features = np.asarray if vectors is None else _similarities(layer, vectors)

    def run(x: Array) -> Array:
        y = features(x) @ weights[:, None] + rho
        is_novelty = layer.attributes.get("one_class")
        return np.asarray(np.where(y > 0, 1, -1) if is_novelty else y, np.float32)

    return run


def _svm_classifier(layer: Layer) -> Workload | None:
    if "post_transform" in layer.attributes or "classlabels_ints" not in layer.attributes:
        return None
    labels, counts = listed(layer, "classlabels_ints"), listed(layer, "vectors_per_class")
    weights, rho = listed(layer, "coefficients", float), listed(layer, "rho", float)
    if not counts.sum():

        def run_linear(x: Array) -> tuple[Array, Array]:
            y = x @ weights.reshape(len(labels), -1).T + rho[:1]
            return labels[y.argmax(1)], y.astype(np.float32)

        return run_linear
    weights = weights.reshape(len(labels) - 1, counts.sum())
    features = _similarities(
        layer, listed(layer, "support_vectors", float).reshape(counts.sum(), -1)
    )
    spans = list(itertools.starmap(slice, itertools.pairwise([0, *counts.cumsum()])))
    first, second = np.triu_indices(len(labels), 1)
    slope, offset = (listed(layer, name, float) for name in ("prob_a", "prob_b"))

    def run(x: Array) -> tuple[Array, Array]:
        similar = features(x)
        parts = np.stack([similar[:, span] @ weights[:, span].T for span in spans], 1)
        y = parts[:, first, second - 1] + parts[:, second, first] + rho
        winners = np.where(y > 0, first, second) + np.arange(len(x))[:, None] * len(labels)
        votes = np.bincount(winners.ravel(), minlength=len(x) * len(labels))
        if slope.size:
            chances = np.zeros((len(x), len(labels), len(labels)))
            chances[:, first, second] = sigmoid(-slope * y - offset).clip(1e-7, 1 - 1e-7)
            chances[:, second, first] = 1 - chances[:, first, second]
            y = _coupled(chances)
        elif len(labels) == 2:
            y = y * [-1, 1]
        return labels[votes.reshape(len(x), len(labels)).argmax(1)], y.astype(np.float32)

    return run


def _coupled(chances: Array) -> Array:
    """Class probabilities from those of each pair, by Wu, Lin and Weng's second method.

    It stops where libsvm does, well short of convergence, so as to give the same numbers.
    """
    count, diagonal = chances.shape[-1], np.arange(chances.shape[-1])
    q = -chances * chances.mT
    q[:, diagonal, diagonal] = np.square(chances).sum(1)
    p = np.full(chances.shape[:2], 1 / count)
    for _ in range(100):
        qp = np.einsum("nij,nj->ni", q, p)
        going = abs(qp - (p * qp).sum(1, keepdims=True)).max(1) >= 0.005 / count
        if not going.any():
            break
        for i in range(count):
            change = going * ((p * qp).sum(1) - qp[:, i]) / q[:, i, i]
            p[:, i] += change
            qp += change[:, None] * q[:, i]
            p, qp = p / (1 + change[:, None]), qp / (1 + change[:, None])
    return p


KERNELS: Kernels = {
    "ai.onnx.ml.SVMClassifier": _svm_classifier,
    "ai.onnx.ml.SVMRegressor": _svm_regressor,
    "ai.onnx.ml.TreeEnsemble": _trees,
    "ai.onnx.ml.TreeEnsembleRegressor": _trees,
}
