"""The GEMM configurations that tuning tries, and the rule that picks one without measuring."""

import math

from ..devices import Device
from ..options import TuningLevel
from ..tiles import FALLBACK_TILE, Config, Problem, Tile

# The first tiles of each list are the rule's, from large to small. A rapid tuning tries only those.
_RULE_TILES = 4
_SCALAR = (
    Tile(64, 128, 16, 8, 8, pipeline_depth=3),
    Tile(64, 64, 32, 8, 4),
    Tile(64, 32, 32, 4, 4),
    Tile(16, 32, 64, 4, 4, slices=8, pipeline_depth=3),
    Tile(128, 64, 16, 8, 8),
    Tile(128, 32, 16, 8, 4, pipeline_depth=3),
    Tile(128, 16, 16, 4, 4, pipeline_depth=3),
    Tile(64, 64, 32, 8, 4, slices=2),
    Tile(64, 64, 16, 8, 4, pipeline_depth=3),
    Tile(64, 32, 32, 8, 4, slices=4, pipeline_depth=3),
    Tile(32, 128, 32, 8, 4),
    Tile(32, 128, 16, 8, 4, pipeline_depth=3),
    Tile(32, 32, 64, 8, 4, slices=8),
    Tile(32, 32, 64, 4, 4, slices=4),
    Tile(32, 32, 32, 4, 4, slices=2, pipeline_depth=4),
    Tile(16, 16, 64, 4, 4, slices=16, pipeline_depth=4),
    Tile(4, 16, 128, 4, 4, slices=32, pipeline_depth=4),
)
_TENSOR = (
    Tile(64, 128, 16, 8, 8, pipeline_depth=3, tensor=True),
    Tile(64, 64, 32, 4, 8, tensor=True),
    Tile(64, 32, 32, 2, 8, pipeline_depth=3, tensor=True),
    Tile(32, 32, 32, 2, 8, slices=2, pipeline_depth=4, tensor=True),
    Tile(128, 128, 16, 8, 16, tensor=True),
    Tile(128, 64, 16, 8, 16, pipeline_depth=3, tensor=True),
    Tile(128, 64, 16, 8, 8, tensor=True),
    Tile(128, 64, 16, 4, 8, pipeline_depth=3, tensor=True),
    Tile(128, 32, 16, 4, 8, pipeline_depth=3, tensor=True),
    Tile(64, 128, 16, 8, 16, pipeline_depth=3, tensor=True),
    Tile(64, 64, 32, 8, 8, slices=2, tensor=True),
    Tile(64, 64, 16, 4, 8, pipeline_depth=4, tensor=True),
    Tile(64, 32, 16, 2, 8, tensor=True),
    Tile(32, 64, 32, 4, 8, slices=2, pipeline_depth=3, tensor=True),
    Tile(32, 32, 64, 4, 8, slices=4, tensor=True),
    Tile(16, 32, 64, 2, 8, slices=4, pipeline_depth=3, tensor=True),
)
# A CPU has few threads and wide registers, and takes seconds to compile each tile.
_CPU = (
    Tile(32, 32, 32, 4, 8),
    Tile(64, 64, 32, 4, 8),
    Tile(16, 64, 32, 2, 16),
    Tile(32, 32, 64, 4, 4, slices=2),
)


def _tiles(problem: Problem, device: Device, level: TuningLevel) -> list[Tile]:
    """Return the tiles that a tuning level tries, of those that fit the device."""
    tiles = _CPU if device.kind == "cpu" else _TENSOR if problem.tensor else _SCALAR
    few = {TuningLevel.NONE: 1, TuningLevel.RAPID: 2} if device.kind == "cpu" else {}
    count = few.get(level, None if level.covers(TuningLevel.NORMAL) else _RULE_TILES)
    return [tile for tile in tiles[:count] if tile.fits(device)] or [FALLBACK_TILE]


def by_rule(problem: Problem, device: Device) -> Config:
    """Choose a configuration without measurements or heuristics.

    It takes the largest tile that is mostly filled and still gives every compute unit work, and
    splits k if units would stay idle.
    """
    for tile in _tiles(problem, device, TuningLevel.NONE):
        groups = tile.groups(problem)
        filled = problem.batch * problem.m * problem.n / (groups * tile.rows * tile.columns)
        if groups >= 2 * device.compute_units and filled > 0.7:
            break
    wanted = min(2 * device.compute_units // groups, problem.k // 512)
    return Config(tile, 1 << int(math.log2(min(max(wanted, 1), 16)))).with_capped_splits(problem)


def candidates(problem: Problem, device: Device, level: TuningLevel) -> list[Config]:
    """Return the configurations to try: each tile, with several split-K counts.

    Splits are capped at a few waves of work-groups, since more only add partial sums.
    """
    waves = 12 if level is TuningLevel.EXHAUSTIVE else 4
    found = []
    for tile in _tiles(problem, device, level):
        most = max(1, waves * device.compute_units // tile.groups(problem))
        counts = [splits for splits in (1, 2, 4, 8, 16, 32) if splits <= most]
        if level is not TuningLevel.EXHAUSTIVE:
            counts = [1, *counts[-2:]]
        found += [Config(tile, splits).with_capped_splits(problem) for splits in counts]
    return list(dict.fromkeys(found))
