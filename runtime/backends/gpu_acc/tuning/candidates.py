"""The GEMM configurations that tuning tries, and the rule that picks one without measuring."""

import functools
import math

from .. import hopper
from ..devices import Device
from ..options import TuningLevel
from ..tiles import Config, Problem, Tile
from .cost_model import is_modelled, predicted_ns

_SPLITS = 1, 2, 3, 4, 6, 8, 16, 32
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


def _stream(rows: int, columns: int, bands: int = 1, teams: int = 1) -> Tile:
    stages = min(8, (hopper.LOCAL_BYTES - 512) // (128 * (rows + columns)))
    return Tile(rows, columns, 32, 2 * bands, columns // 4, teams, stages, "stream")


_HOPPER = (
    _warpgroup(128, 128, 3),
    _warpgroup(128, 64, 4),
    _warpgroup(64, 64, 6),
    _warpgroup(64, 32, 8),
    _warpgroup(128, 192, 5),
    _warpgroup(128, 128, 3, bands=2),
    _warpgroup(128, 96, 3),
    _warpgroup(128, 32, 2),
    _warpgroup(64, 128, 4),
    _warpgroup(64, 96, 5),
    _warpgroup(64, 64, 3),
    _stream(128, 128, bands=2, teams=2),
    _stream(128, 64, bands=2, teams=2),
    _stream(128, 256),
    _stream(128, 192),
    _stream(192, 192),
    _stream(192, 128),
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
    tiles = (*_HOPPER[:1], *_TENSOR[1:_RULE_TILES]) if problem.tensor else _SMALL
    return [Config(tile) for tile in tiles if tile.fits(device)]


@functools.lru_cache(maxsize=1024)
def by_rule(problem: Problem, device: Device) -> Config:
    """Choose a configuration without measurements or heuristics.

    On Hopper's tensor cores, it is the one that the cost model predicts to be fastest. Elsewhere it
    has the largest tile that is mostly filled and still gives every compute unit work, and splits k
    if units would stay idle.
    """
    if problem.tensor and device.hopper:
        units, configs = device.compute_units, candidates(problem, device, TuningLevel.EXHAUSTIVE)
        modelled = (config for config in configs if is_modelled(problem, config, units))
        return min(modelled, key=lambda config: predicted_ns(problem, config, units))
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
    found = []
    for tile in _tiles(problem, device, level):
        units, groups = device.compute_units, tile.groups(problem)
        one_wave, three_waves, all_useful = (
            [splits for splits in _SPLITS if splits <= max(1, waves * units // groups)]
            for waves in (1, 3, 6)
        )
        counts = (
            all_useful if level is TuningLevel.EXHAUSTIVE else (1, one_wave[-1], three_waves[-1])
        )
        found += [Config(tile, splits).with_capped_splits(problem) for splits in counts]
    return [config for config in dict.fromkeys(found) if config.suits(problem, device)]
