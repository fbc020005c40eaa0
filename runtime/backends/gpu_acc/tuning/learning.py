"""Learns heuristics from tuning results.

A classifier would count every miss alike, though most cost nothing. This tree is grown on regret:
the time lost, as a share of the best time, by giving all products in a leaf one configuration.
"""

import math

import numpy as np
from numpy.typing import NDArray

from ..tiles import Config, Problem
from .heuristics import FEATURES, Branch, Heuristics, Tree
from .tuning_file import TuningResult, TuningResults

_MAX_TREE_DEPTH = 8
_MIN_LEAF_SIZE = 3
_MIN_GAIN = 0.1
"""A branch must save this much regret, summed over its products. Less is taken for noise."""
_UNTRIED_REGRET = 1.0


def learn(device: str, results: TuningResults) -> Heuristics:
    """Fit a decision tree for each mode that `results` cover."""
    modes = {problem.mode for problem in results}
    split = {mode: {p: r for p, r in results.items() if p.mode == mode} for mode in modes}
    return Heuristics(device, {mode: _learn_tree(part) for mode, part in split.items()})


def _learn_tree(results: TuningResults) -> Tree:
    configs = sorted({config for result in results.values() for config in result.times_ns}, key=str)
    regrets = np.array([_regrets(problem, result, configs) for problem, result in results.items()])
    features = np.array([[read(problem) for read in FEATURES.values()] for problem in results])

    def grow(rows: NDArray[np.intp], depth: int) -> Tree:
        totals = regrets[rows].sum(axis=0)
        cuts = [_best_cut(column, regrets[rows]) for column in features[rows].T]
        index = min(range(len(cuts)), key=lambda i: cuts[i][0])
        regret, at_most = cuts[index]
        if depth == _MAX_TREE_DEPTH or regret > totals.min() - _MIN_GAIN:
            return configs[int(totals.argmin())]
        below = features[rows, index] <= at_most
        sides = grow(rows[below], depth + 1), grow(rows[~below], depth + 1)
        return Branch(list(FEATURES)[index], at_most, *sides)

    return grow(np.arange(len(results)), 0)


def _regrets(problem: Problem, result: TuningResult, configs: list[Config]) -> list[float]:
    """Return each configuration's regret on one product: log(its time / the best time).

    One that was not timed gets a pessimistic value.
    """
    best = result.times_ns[result.best]
    times = [result.times_ns.get(config.with_capped_splits(problem)) for config in configs]
    worst = max(_UNTRIED_REGRET, math.log(max(result.times_ns.values()) / best))
    return [math.log(time / best) if time else worst for time in times]


def _best_cut(values: NDArray[np.int64], regrets: NDArray[np.float64]) -> tuple[float, int]:
    """Find the best threshold on `values`. Return the two leaves' regret, and the threshold."""
    order = np.argsort(values)
    values, below = values[order], regrets[order].cumsum(axis=0)
    costs = below.min(axis=1) + (below[-1] - below).min(axis=1)
    last = range(_MIN_LEAF_SIZE - 1, len(values) - _MIN_LEAF_SIZE)
    cuts = [i for i in last if values[i] < values[i + 1]]
    if not cuts:
        return math.inf, 0
    cut = min(cuts, key=costs.__getitem__)
    return float(costs[cut]), math.isqrt(int(values[cut]) * int(values[cut + 1]))
