"""A network's sampled inferences as the columns and matrices that the page works from."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ....analysis.cost_curve import expected_ns
from ....analysis.history.samples import Floats, Samples
from ....analysis.history.setups import SizedSetup
from ....analysis.history.sizes import ELEMENTS, sizes_of
from ....analysis.inference_json import overhead_of
from ....pipe.model import Column
from ....pipe.model.facts import WAIT
from ....pipe.statistics.attribution import OTHER
from ....pipe.statistics.phases import PHASES
from ....text import size_text
from .packing import pack
from .rows import Rows

_MIN_SAMPLES = 64
_MAX_WHOLE_CALLS = 8192
_MAX_SIZES = 6
_MAX_LISTED_INPUTS = 4


def series_json(sides: Sequence[Samples], rows: Rows, most_cells: int) -> dict[str, Any]:
    """Join the samples of one history, or of two that are compared, into one series.

    The series has the samples whose layers were timed, thinned evenly to at most `most_cells` layer
    times. If others were timed only as a whole, `whole` is a second series of all, without layers.
    """
    sides = [side[np.argsort(side.column("position"), kind="stable")] for side in sides]
    most = max(most_cells // len(rows) // len(sides), _MIN_SAMPLES)
    timed = [_spaced(np.flatnonzero(~side.column("untimed")), most) for side in sides]
    kept = [side[chosen] for side, chosen in zip(sides, timed, strict=True)]
    whole = None
    if any(side.column("untimed").any() for side in sides):
        whole = _calls_json(sides, [_spaced(np.arange(len(x)), _MAX_WHOLE_CALLS) for x in sides])
    times = np.hstack([_times(side, rows) for side in kept])
    if whole:  # the rest of a sampled call is mostly the cost of sampling it
        slowed = np.concatenate([side.slowed_by_sampling() for side in kept])
        times[rows.place_of_part(OTHER), slowed] = np.nan
    repeats = any(side.calls for side in kept)
    return {
        **_calls_json(sides, timed),
        "whole": whole,
        "times": pack(times),
        "calls": pack(np.hstack([_calls(side, rows) for side in kept])) if repeats else None,
        **_costs(kept, rows),
    }


def shape_label(shape: SizedSetup) -> str:
    """The input shapes as text. Of many inputs, as a cache has, each size is told once."""
    inputs = shape.input_shapes
    if len(inputs) <= _MAX_LISTED_INPUTS:
        return shape.shape_text
    firsts = {sizes: name for name, sizes in reversed(inputs)}
    told = [f"{name} {size_text(sizes)}" for name, sizes in inputs if firsts[sizes] == name]
    rest = len(inputs) - len(told)
    return ", ".join(told) + (f" and {rest} more of these sizes" if rest else "")


def _spaced(indices: Column, most: int) -> Column:
    """Return at most `most` of the indices, evenly spaced and with the last."""
    places = np.linspace(len(indices) - 1, 0, min(len(indices), most))
    return indices[places.round().astype(np.intp)[::-1]]


def _calls_json(sides: Sequence[Samples], chosen: Sequence[Column]) -> dict[str, Any]:
    """Describe the chosen samples of each side as whole calls. B's are numbered on from A's."""
    kept, parts, first_position = [], [], 0
    for side, indices in zip(sides, chosen, strict=True):
        kept.append(side[indices])
        parts.append(_sums_up_to(side, indices) | _columns(kept[-1]))
        parts[-1]["position"] = parts[-1]["position"] + first_position
        first_position += int(side.column("position").max(initial=-1)) + 1
    labels: dict[str, int] = {}
    shapes = np.concatenate(
        [side.per_shape(lambda x: labels.setdefault(shape_label(x), len(labels))) for side in kept]
    )
    return {
        **{name: np.concatenate([part[name] for part in parts]).tolist() for name in parts[0]},
        "dated": all(source.wall_clock for side in kept for source in side.sources.values()),
        "sides": [len(side) for side in kept],
        "shape": shapes.astype(int).tolist(),
        "shapes": list(labels),
        "phases": list(PHASES),
        "sizes": _varying_sizes(kept),
    }


def _sums_up_to(samples: Samples, indices: Column) -> dict[str, Column]:
    """Return, for each of these samples, exact sums over the inferences since the one before."""
    sums = {name: samples.column(name) for name in ("count", "busy_ns")}
    sums["waited_ns"] = samples.total(WAIT)
    return {name: np.diff(np.cumsum(x)[indices], prepend=0) for name, x in sums.items()}


def _columns(samples: Samples) -> dict[str, Column]:
    """What each sample is. Its `phase` counts from 1, and is 0 if it has none."""
    tokens = np.array([samples.fact(fact).clip(0) for fact in PHASES.values()])
    phase = np.where(tokens.any(axis=0), (tokens > 0).argmax(axis=0) + 1, 0)
    fitted_ns = np.zeros(len(samples), np.int64)
    for number in np.unique(phase).tolist():
        fitted_ns[phase == number] = expected_ns(samples[phase == number])
    return {
        "position": samples.column("position"),
        "unix_ms": samples.column("time_ns") // 1_000_000,
        "duration_ns": samples.column("duration_ns"),
        "run_ns": samples.run_ns(),
        "fitted_ns": fitted_ns,
        "phase": phase,
        "tokens": tokens.sum(axis=0),
    }


def _varying_sizes(sides: Sequence[Samples]) -> list[tuple[str, list[int]]]:
    """The sizes that differ between samples, by name. The one with the most values comes first."""
    found = [sizes_of(side) for side in sides]
    distinct: dict[bytes, tuple[int, str, Floats]] = {}
    for key in (key for key in found[0] if all(key in sizes for sizes in found)):
        column = np.concatenate([sizes[key] for sizes in found])
        values, ranks = np.unique(column, return_inverse=True)
        # The total stands in when no axis varies. Two totals are then two models, not two sizes.
        if (not distinct and len(values) > 2) if key == ELEMENTS else len(values) > 1:
            distinct.setdefault(ranks.tobytes(), (len(values), _size_name(key), column))
    ranked = sorted(distinct.values(), key=lambda size: -size[0])[:_MAX_SIZES]
    return [(name, column.astype(np.int64).tolist()) for _, name, column in ranked]


def _size_name(key: Hashable) -> str:
    return "{}, axis {}".format(*key) if isinstance(key, tuple) else str(key)


def _times(samples: Samples, rows: Rows) -> Floats:
    """Return [rows, samples] of times, with NaN where a row did not run."""
    matrix = np.full((len(rows), len(samples)), np.nan, np.float32)
    for setup_id, mine in samples.groups("setup").items():
        runs, places = samples[mine], rows.places(samples.setups[setup_id].rows)
        matrix[places[:, None], mine] = np.where(runs.layer_calls(), runs.layer_ns(), np.nan).T
        for part, ns in overhead_of(runs).items():
            matrix[rows.place_of_part(part), mine] = ns
    return matrix


def _calls(samples: Samples, rows: Rows) -> Floats:
    matrix = np.zeros((len(rows), len(samples)), np.float32)
    for setup_id, mine in samples.groups("setup").items():
        places = rows.places(samples.setups[setup_id].rows)
        matrix[places[:, None], mine] = samples[mine].layer_calls().T
    return matrix


def _costs(sides: Sequence[Samples], rows: Rows) -> dict[str, Any]:
    """The FLOPs and bytes of one call as [rows, sized setups], and each sample's column there."""
    matrices: list[Floats] = []
    columns: list[int] = []
    for samples in sides:
        _, firsts, which = np.unique(
            samples.column("shape"), return_index=True, return_inverse=True
        )
        columns += (which + sum(matrix.shape[2] for matrix in matrices)).tolist()
        matrix, each = np.full((2, len(rows), len(firsts)), np.nan, np.float32), samples[firsts]
        for setup_id, mine in each.groups("setup").items():
            cells = rows.places(samples.setups[setup_id].rows)[:, None], mine
            matrix[0][cells] = each[mine].layer_flops().T
            matrix[1][cells] = each[mine].layer_bytes().T
        matrices.append(matrix)
    flops, size = np.concatenate(matrices, axis=2)
    return {"flops": pack(flops), "bytes": pack(size), "cost_column": columns}
