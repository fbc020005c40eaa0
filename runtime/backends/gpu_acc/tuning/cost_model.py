"""Predicts a configuration's time on Hopper's tensor cores.

What decides there is how evenly the tiles fall on the multiprocessors, which changes too sharply
with the sizes for a decision tree to learn. `benchmarks/gpu_costs.py` fits the costs.
"""

import operator
from typing import NamedTuple

from .. import hopper
from ..tiles import Config, Problem

_REGISTERS, _SPARE_REGISTERS = 1 << 16, 64
"""What a multiprocessor has, and about what a work-item needs besides its sums."""


class Terms(NamedTuple):
    """What the busiest multiprocessor does, or the nanoseconds that each such thing costs."""

    launches: float
    words_fetched: float
    products: float
    result_bytes: float
    waves: float
    ring_laps: float
    joins: float
    sums_joined: float


COSTS = {
    "tensor": Terms(2820, 0.0452, 0.000633, 0.0291, 1120, 560, 1580, 11.1),
    "warpgroup": Terms(3390, 0.00891, 0.000371, 0.0363, 1430, 1110, 1870, 11.2),
    "stream": Terms(6540, 0.0056, 0.00027, 0.0487, 400, 387, 0, 0),
}
"""For each kind of tile, on an H100."""


def terms(problem: Problem, config: Config, compute_units: int) -> Terms:
    """Count what the busiest multiprocessor does. A wave is the groups that it holds at once."""
    tile, splits = config.tile, config.splits
    groups = -(-tile.groups(problem) * splits // compute_units)
    steps, sums = -(-problem.k // (splits * tile.step(problem))), tile.item_rows * tile.item_columns
    at_once = min(
        hopper.LOCAL_BYTES // (16 * tile.local_quads + 1024),
        _REGISTERS // (tile.items * (sums + _SPARE_REGISTERS)),
    )
    waves, area = -(-groups // max(1, at_once)), tile.rows * tile.columns
    return Terms(
        launches=1,
        words_fetched=groups * steps * (tile.rows + tile.columns) * tile.depth,
        products=groups * steps * area * tile.depth,
        result_bytes=groups * area * (2 if problem.half else 4) * (1 + problem.residual),
        waves=waves,
        ring_laps=waves * steps / tile.pipeline_depth,
        joins=splits > 1,
        sums_joined=(splits - 1) * sums,
    )


def is_modelled(problem: Problem, config: Config, compute_units: int) -> bool:
    """Whether the prediction holds: for one launch, and a stream only if it fills the device."""
    if config.tile.kind == "stream":
        return 4 * config.tile.groups(problem) >= 3 * compute_units
    return config.joins_in_kernel


def predicted_ns(problem: Problem, config: Config, compute_units: int) -> float:
    counts = terms(problem, config, compute_units)
    return float(sum(map(operator.mul, counts, COSTS[config.tile.kind])))
