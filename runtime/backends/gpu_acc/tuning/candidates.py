"""The GEMM configurations that tuning tries, and the rule that picks one without measuring."""

import math

from ..devices import Device
from ..options import TuningLevel
from ..tiles import Config, Problem, Tile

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
    Tile(64, 128, 16, 8, 8, pipeline_depth=3, kind="tensor"),
    Tile(64, 64, 32, 4, 8, kind="tensor"),
    Tile(64, 32, 32, 2, 8, pipeline_depth=3, kind="tensor"),
    Tile(32, 32, 32, 2, 8, slices=2, pipeline_depth=4, kind="tensor"),
    Tile(128, 128, 16, 8, 16, kind="tensor"),
    Tile(128, 64, 16, 8, 16, pipeline_depth=3, kind="tensor"),
    Tile(128, 64, 16, 8, 8, kind="tensor"),
    Tile(128, 64, 16, 4, 8, pipeline_depth=3, kind="tensor"),
    Tile(128, 32, 16, 4, 8, pipeline_depth=3, kind="tensor"),
    Tile(64, 128, 16, 8, 16, pipeline_depth=3, kind="tensor"),
    Tile(64, 64, 32, 8, 8, slices=2, kind="tensor"),
    Tile(64, 64, 16, 4, 8, pipeline_depth=4, kind="tensor"),
    Tile(64, 32, 16, 2, 8, kind="tensor"),
    Tile(32, 64, 32, 4, 8, slices=2, pipeline_depth=3, kind="tensor"),
    Tile(32, 32, 64, 4, 8, slices=4, kind="tensor"),
    Tile(16, 32, 64, 2, 8, slices=4, pipeline_depth=3, kind="tensor"),
)


def _warpgroup(rows: int, columns: int, pipeline_depth: int, bands: int = 1) -> Tile:
    return Tile(rows, columns, 32, 2 * bands, columns // 4, 1, pipeline_depth, "warpgroup")


_HOPPER = (
    _warpgroup(128, 128, 3),
    _warpgroup(128, 64, 4),
    _warpgroup(64, 64, 6),
    _warpgroup(64, 32, 8),
    _warpgroup(128, 256, 4),
    _warpgroup(128, 192, 5),
    _warpgroup(128, 128, 3, bands=2),
    _warpgroup(128, 96, 3),
    _warpgroup(128, 64, 2),
    _warpgroup(128, 32, 2),
    _warpgroup(64, 128, 4),
    _warpgroup(64, 128, 2),
    _warpgroup(64, 96, 5),
    _warpgroup(64, 64, 3),
    *(_TENSOR[i] for i in (0, 3, 7, 8, 12, 15)),
)
# Where local memory is only global memory, and a work-item has few registers.
_DIRECT = (
    Tile(32, 32, 4, 4, 4, kind="direct"),
    Tile(64, 16, 4, 4, 4, kind="direct"),
    Tile(8, 32, 4, 2, 4, kind="direct"),
    Tile(1, 64, 4, 1, 4, kind="direct"),
    Tile(64, 32, 4, 8, 4, kind="direct"),
    Tile(32, 64, 4, 4, 8, kind="direct"),
    Tile(16, 16, 4, 4, 4, kind="direct"),
    *_SCALAR[1:3],
)
_SMALL = Tile(16, 16, 16, 4, 4), Tile(8, 8, 8, 4, 4), Tile(4, 4, 4, 4, 4)
# A CPU has few threads and wide registers, and takes seconds to compile each tile.
_CPU = (
    Tile(32, 32, 32, 4, 8),
    Tile(64, 64, 32, 4, 8),
    Tile(16, 64, 32, 2, 16),
    Tile(32, 32, 64, 4, 4, slices=2),
)


def _tiles(problem: Problem, device: Device, level: TuningLevel) -> list[Tile]:
    """Return the tiles that a tuning level tries, each shrunk to fit the device."""
    count = None if level.covers(TuningLevel.NORMAL) else _RULE_TILES
    tiles: tuple[Tile, ...] = _DIRECT if device.emulates_local_memory else _SCALAR
    if problem.tensor:
        tiles = _HOPPER if device.hopper else _TENSOR
    elif device.kind == "cpu":
        tiles, count = _CPU, {TuningLevel.NONE: 1, TuningLevel.RAPID: 2}.get(level)
    fitted = filter(None, (tile.fitted(device) for tile in tiles[:count]))
    return list(dict.fromkeys(fitted)) or [fallbacks(problem, device)[0].tile]


def fallbacks(problem: Problem, device: Device) -> list[Config]:
    """Return ever smaller configurations, for when the device refuses a kernel once it is built."""
    tiles = _TENSOR[1:_RULE_TILES] if problem.tensor else _SMALL
    return [Config(tile) for tile in tiles if tile.fits(device)]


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
    wanted = min(2 * device.compute_units // groups, problem.k // (512 << problem.half))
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
