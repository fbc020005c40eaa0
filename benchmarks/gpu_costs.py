"""Fits the costs in GpuAcc's cost model for Hopper: python -m benchmarks.gpu_costs TUNING.json

The file holds exhaustive results for some hundreds of random shapes, as `gpu_heuristics` writes.
The fit starts from least squares, and then minimises the time that its choices lose.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.optimize import minimize, nnls

from layertap.runtime.backends.gpu_acc.tuning.cost_model import COSTS, is_modelled, terms
from layertap.runtime.backends.gpu_acc.tuning.tuning_file import read_tuning

SOFTNESS = 0.03
"""Predictions that differ by this share are about equally likely to be chosen."""
ACCURACY = 0.3
"""The weight of the predictions' own errors, beside the time lost."""


def fit(results, compute_units):
    """Return a row of costs for each kind of tile."""
    rows, times, products = [], [], []
    for index, (problem, result) in enumerate(x for x in results.items() if x[0].tensor):
        for config, time_ns in result.times_ns.items():
            if is_modelled(problem, config, compute_units):
                is_kind = [kind == config.tile.kind for kind in COSTS]
                rows.append(np.outer(is_kind, terms(problem, config, compute_units)).ravel())
                times.append(time_ns)
                products.append(index)
    rows, times, product = np.array(rows), np.array(times), np.array(products)
    starts = np.flatnonzero(np.diff(product, prepend=-1))
    regret = np.log(times / np.minimum.reduceat(times, starts)[product])
    shares, weight = rows / times[:, None], np.exp(-2 * regret)
    scale = np.sqrt((shares**2).sum(0) / np.maximum(1, (shares > 0).sum(0))) + 1e-30
    shares, trust = shares / scale, ACCURACY * weight**2 / (weight**2).sum()

    def loss_and_gradient(costs):
        ratio = shares @ costs + 1e-9
        error = np.log(ratio)
        score = -(error + regret) / SOFTNESS
        odds = np.exp(score - np.maximum.reduceat(score, starts)[product])
        chance = odds / np.add.reduceat(odds, starts)[product]
        lost = np.add.reduceat(chance * regret, starts)
        slope = chance * (lost[product] - regret) / SOFTNESS / len(starts) + 2 * trust * error
        return lost.mean() + trust @ error**2, shares.T @ (slope / ratio)

    start = nnls(shares * weight[:, None], weight)[0]
    best = minimize(loss_and_gradient, start, jac=True, bounds=[(0, None)] * len(start))
    return (best.x / scale).reshape(len(COSTS), -1)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("tuning", type=Path)
    parser.add_argument("--compute-units", type=int, default=132)
    arguments = parser.parse_args()
    costs = fit(read_tuning(arguments.tuning)[1], arguments.compute_units)
    for kind, row in zip(COSTS, costs, strict=True):
        print(kind, *(f"{cost:.3g}" for cost in row))


if __name__ == "__main__":
    main()
