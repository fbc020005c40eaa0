"""Goes through a network's history for changes, and gives each its cause and its onset."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from .causes import cpu_contention, layer_slower
from .findings import Cause, Finding
from .history.comparable_ranges import Stretch, early_medians, epochs, lanes, levelled
from .history.samples import Floats, Samples
from .history.sink import NetworkHistory
from .run_comparison import compare
from .statistics.change_points import (
    Change,
    find_rise,
    log_means,
    lows,
    ratios,
    sharpen,
    window_edges,
)

_MAX_BUILDS = 32
_MAX_SUSPECTS = 32
_MIN_EPOCH = 4
_WELL_BEFORE = 0.8
_NEAR = 1024
"""Samples on each side of a change of build that are compared."""


def explain(history: NetworkHistory) -> list[Finding]:
    """Empty if nothing changed. A change that several processes share is one finding."""
    every = lanes(history.samples)
    found: dict[tuple[object, ...], dict[int, list[Finding]]] = {}
    for number, lane in enumerate(every):
        for finding in _in_lane(lane):
            key = finding.cause, finding.layer, finding.backend
            found.setdefault(key, {}).setdefault(number, []).append(finding)
    findings = []
    for by_lane in found.values():
        worst = max(by_lane, key=lambda number: max(f.delta_ns for f in by_lane[number]))
        where: tuple[str, ...] = ()
        if len(every) > 1:
            process = every[worst].source_at(-1).process
            where = (
                f"Seen in {len(by_lane)} of {len(every)} copies of the network that ran side by "
                f"side, and most in {process.name} ({process.pid}).",
            )
        for finding in by_lane[worst]:
            findings.append(
                replace(finding, network=history.name, evidence=finding.evidence + where)
            )
    return findings


def _in_lane(lane: Samples) -> Iterator[Finding]:
    builds = lane.by_build()
    for build in builds[1:][-_MAX_BUILDS:]:
        yield from _new_build(lane, build)
    for build in builds[-_MAX_BUILDS:]:
        parts = [part for part in epochs(build) if len(part.steady()) >= _MIN_EPOCH]
        yield from _new_shapes(parts)
        layers: list[Finding] = []
        stretches = [levelled(part.steady()) for part in parts]
        for stretch in stretches:
            yield from _heavier_mix(stretch.samples)
            layers += _slower_layers(stretch)
        crowding = [*_lock_wait(build.steady()), *_contention(build.steady(), stretches, layers)]
        yield from crowding
        # What began well before the crowding is no side effect of it.
        early = min((f.onset_inference or 0 for f in crowding), default=0) * _WELL_BEFORE
        yield from (f for f in layers if (f.onset_inference or 0) < early)
        if later := [f for f in layers if (f.onset_inference or 0) >= early]:
            yield from cpu_contention.without_side_effects(
                later, crowding, build.setup.rows[0].name
            )


def _new_build(lane: Samples, build: Samples) -> Iterator[Finding]:
    onset = int(np.argmax(lane.column("setup") == build.column("setup")[0]))
    earlier = max(lane[:onset][-_NEAR:].by_build(), key=lambda b: b.column("time_ns")[-1])
    same_source = earlier.column("source")[-1] == build.column("source")[0]
    if same_source and earlier.column("warm_up").all():
        return  # traffic of mixed shapes has only just begun
    before, after = earlier.steady(), build[:_NEAR].steady()
    comparison = compare(before, after)
    found = comparison.findings()
    if comparison.resized_input:
        grown = cpu_contention.input_shape(before, after)
        grown = replace(grown, delta_ns=grown.delta_ns - sum(f.delta_ns for f in found))
        found += _if_costly(grown, before)
    for finding in found:
        yield _dated(finding, lane, onset)


def _new_shapes(parts: list[Samples]) -> Iterator[Finding]:
    """Where one set of shapes gave way to another. A run of rises is told as one."""
    sizes = [cpu_contention.work(part).mean() for part in parts]
    first = 0
    for index, (size, next_size) in enumerate(pairwise([*sizes, 0.0])):
        if next_size > size:
            continue
        if index > first:
            grown = cpu_contention.input_shape(parts[first].steady(), parts[index].steady())
            yield from (_dated(f, parts[first + 1], 0) for f in _if_costly(grown, parts[first]))
        first = index + 1


def _heavier_mix(samples: Samples) -> Iterator[Finding]:
    work = cpu_contention.work(samples)
    least = cpu_contention.LEAST_GROWTH
    if change := find_rise(len(work), partial(log_means, work), least):
        before = samples[change.before]
        for finding in _if_costly(
            cpu_contention.input_shape(before, samples[change.after]), before
        ):
            yield _placed(finding, samples, change, work)


def _if_costly(grown: Finding, before: Samples) -> list[Finding]:
    return [grown] if grown.delta_ns > cpu_contention.LEAST_GROWTH * before.median_ns() else []


def _slower_layers(stretch: Stretch) -> Iterator[Finding]:
    if len(stretch.rows) < 2:
        return
    usual_ns = early_medians(stretch.layer_ns)
    shifts = np.log(stretch.layer_ns / usual_ns)
    pace = layer_slower.paces(shifts, layer_slower.witnesses(usual_ns))
    relative = np.subtract(shifts, pace[:, None], out=shifts)

    levels = lows(relative, window_edges(len(stretch)))
    rises = np.sort(levels - np.minimum.accumulate(levels), axis=0)[-min(3, len(levels))]
    worth_ns = usual_ns * np.expm1(rises) * (rises > layer_slower.LEAST_RISE)
    suspects = np.argsort(-worth_ns)[:_MAX_SUSPECTS]
    for column in suspects[worth_ns[suspects] > layer_slower.LEAST_NS].tolist():
        series = relative[:, column] - pace * layer_slower.sensitivity(relative[:, column], pace)
        if change := find_rise(len(series), partial(lows, series), layer_slower.LEAST_RISE):
            onset, near = change.onset, len(stretch) // 8
            crowding_ns = layer_slower.new_crowding_ns(
                stretch.samples[max(onset - near, 0) : onset], stretch.samples[onset : onset + near]
            )
            before, after = stretch[change.before], stretch[change.after]
            verdict = layer_slower.judge(
                before, after, 0 if change.gradual else crowding_ns, change.caution
            )
            if verdict.blamed[column]:
                finding = verdict.finding(column, "gradually " * change.gradual)
                yield _placed(finding, stretch.samples, change, series)


def _lock_wait(samples: Samples) -> Iterator[Finding]:
    waited_ns, busy_ns = samples.column("waited_ns"), samples.column("busy_ns")
    levels = partial(log_means, 1 + waited_ns / busy_ns.clip(1))
    change = find_rise(len(samples), levels, cpu_contention.LEAST_WAIT)
    if change and (
        found := cpu_contention.lock_wait(samples[change.before], samples[change.after])
    ):
        yield _placed(found, samples, change, waited_ns / busy_ns.clip(1))


def _contention(
    samples: Samples, stretches: Iterable[Stretch], layers: list[Finding]
) -> Iterator[Finding]:
    """By the CPU clock if that shows it, and otherwise by the slowing of everything."""
    explained_ns = sum(finding.delta_ns for finding in layers)
    off_ns, clocked_ns = samples.column("off_cpu_ns"), samples.column("clocked_ns")
    off_cpu = partial(ratios, off_ns, clocked_ns)
    if change := find_rise(len(samples), off_cpu, cpu_contention.LEAST_OFF_CPU, overlap=0.25):
        before, after = samples[change.before], samples[change.after]
        if found := cpu_contention.preemption(before, after, explained_ns):
            if not layers and before.setup == after.setup:
                found = cpu_contention.stalling_layer(levelled(before), levelled(after)) or found
            yield _placed(found, samples, change, off_ns / clocked_ns.clip(1))
            return
    for stretch in stretches:
        yield from _slowdown(stretch, explained_ns)


def _slowdown(stretch: Stretch, explained_ns: float) -> Iterator[Finding]:
    means_ns = cpu_contention.mean_durations(stretch)
    levels = partial(log_means, means_ns)
    if change := find_rise(len(stretch), levels, cpu_contention.LEAST_SLOWDOWN):
        before, after = stretch[change.before], stretch[change.after]
        if found := cpu_contention.slowdown(before, after, explained_ns):
            if not explained_ns:
                found = cpu_contention.stalling_layer(before, after) or found
            yield _placed(found, stretch.samples, change, means_ns)


def _placed(finding: Finding, samples: Samples, change: Change, series: Floats) -> Finding:
    if change.ended is not None:
        finding = replace(finding, ended_inference=int(samples.column("position")[change.ended]))
    return _dated(finding, samples, sharpen(change, series))


def _dated(finding: Finding, samples: Samples, onset: int) -> Finding:
    old, new = samples.source_at(max(onset - 1, 0)), samples.source_at(onset)
    evidence = finding.evidence
    if old is not new and finding.cause != Cause.MODEL_CHANGED:
        evidence += ("It began when the network was loaded anew.",)
    return replace(
        finding,
        evidence=(*evidence, *cpu_contention.new_versions(old, new)),
        onset_inference=int(samples.column("position")[onset]),
        onset_unix_ns=int(samples.column("time_ns")[onset]) if new.wall_clock else None,
    )
