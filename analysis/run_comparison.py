"""Sets two runs of a network side by side, and says what the second does differently."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ..text import counted, duration, listed
from .causes.backend_fallback import fallbacks
from .causes.layer_slower import judge, new_crowding_ns
from .findings import Cause, Finding
from .history.comparable_ranges import Stretch, levelled
from .history.samples import Row, Samples, Setup
from .row_matching import Side, match


@dataclass(frozen=True, slots=True)
class Pair:
    """The same nodes in both runs. A side is None if that run lacks them."""

    before: Side | None
    after: Side | None


@dataclass(frozen=True, slots=True)
class Comparison:
    """Of one input shape on each side: the same one, if they have any in common."""

    before: Stretch
    after: Stretch
    pairs: tuple[Pair, ...]

    @property
    def same_shape(self) -> bool:
        return _alike(self.before.samples.setup, self.after.samples.setup)

    @property
    def resized_input(self) -> bool:
        """Whether shapes can be a cause. Of models that share no node, they say nothing."""
        return not self.same_shape and any(pair.before and pair.after for pair in self.pairs)

    @property
    def rebuilt(self) -> bool:
        """Whether the model or the backends differ."""
        return self.before.samples.setup.build != self.after.samples.setup.build

    def findings(self) -> list[Finding]:
        """What the layers and the model account for."""
        both = [(p.before, p.after) for p in self.pairs if p.before and p.after]
        stayed = [(a, b) for a, b in both if a.main.backend == b.main.backend]
        growth = 1.0
        if stayed and not self.same_shape:
            growth = float(np.median([b.median_ns / a.median_ns for a, b in stayed]))
        moved = [(a, b) for a, b in both if a.main.backend != b.main.backend]
        moves = sorted(fallbacks(moved, growth), key=lambda f: -f.delta_ns)
        slower = list(self._slower(stayed)) if self.same_shape and stayed else []
        if moves:
            beside = _neighbours(self.after.rows, {b.main.name for _, b in moved})
            moves[0] = self._with_tolls(moves[0], [f for f in slower if f.layer in beside])
            slower = [f for f in slower if f.layer not in beside]
        told = {finding.layer for finding in slower}
        resized = [(a, b) for a, b in stayed if a.flops != b.flops and b.main.name not in told]
        changed = self._model_changed(resized if self.same_shape else [], growth)
        return [*moves, *slower, *filter(None, [changed])]

    def _slower(self, stayed: Sequence[tuple[Side, Side]]) -> Iterator[Finding]:
        old, new = (
            replace(
                whole,
                rows=tuple(side.main for side in sides),
                layer_ns=np.column_stack([side.times_ns for side in sides]),
            )
            for whole, sides in zip(
                (self.before, self.after), zip(*stayed, strict=True), strict=True
            )
        )
        verdict = judge(old, new, new_crowding_ns(old.samples, new.samples))
        for column in np.flatnonzero(verdict.blamed).tolist():
            finding, (a, b) = verdict.finding(column), stayed[column]
            if len(a.rows) != len(b.rows):
                fact = (
                    f"Its nodes ran as {counted(len(a.rows), 'layer')}, and now as {len(b.rows)}."
                )
                finding = replace(finding, evidence=(*finding.evidence, fact))
            elif a.flops and b.flops and b.flops > 1.05 * a.flops:
                fact = f"The model now gives it {b.flops / a.flops:.1f} times the arithmetic."
                finding = replace(finding, evidence=(fact, *finding.evidence))
            yield finding

    def _lone(self, copies: bool) -> tuple[list[Side], list[Side]]:
        """What was added and what removed: of the model's own nodes, or else of the copies."""
        added = [p.after for p in self.pairs if p.after and not p.before]
        removed = [p.before for p in self.pairs if p.before and not p.after]
        return (
            [side for side in added if _is_copy(side.main) == copies],
            [side for side in removed if _is_copy(side.main) == copies],
        )

    def _model_changed(self, resized: list[tuple[Side, Side]], growth: float) -> Finding | None:
        old, new = (side.samples.setup.weights_hash for side in (self.before, self.after))
        added, removed = self._lone(copies=False)
        facts = []
        if old and new and old != new:
            facts.append(f"the weights' hash went from {old[:12]} to {new[:12]}")
        for verb, sides in (("added", added), ("removed", removed)):
            if names := [s.main.name for s in sides]:
                facts.append(f"{counted(len(names), 'layer')} {verb} ({listed(names)})")
        # Rows that are fused otherwise differ in their arithmetic without any change of model.
        resized = [(a, b) for a, b in resized if a.main.sources == b.main.sources]
        if resized:
            names = [b.main.name for _, b in resized]
            facts.append(f"{counted(len(names), 'layer')} resized ({listed(names)})")
        if not facts:
            return None
        delta_ns = sum(s.median_ns for s in added) - growth * sum(s.median_ns for s in removed)
        delta_ns += sum(b.median_ns - a.median_ns for a, b in resized)
        old_ns, new_ns = (side.samples.median_ns() for side in (self.before, self.after))
        return Finding(
            Cause.MODEL_CHANGED,
            round(delta_ns),
            f"The model changed: {'; '.join(facts)}.",
            (f"A median inference went from {duration(old_ns)} to {duration(new_ns)}.",),
        )

    def _with_tolls(self, move: Finding, neighbours: list[Finding]) -> Finding:
        """Charge a change of backend with what crossing between backends costs."""
        added, removed = self._lone(copies=True)
        copies_ns = round(sum(s.median_ns for s in added) - sum(s.median_ns for s in removed))
        tolls = {"copies between backends": copies_ns}
        for neighbour in neighbours:
            tolls[f"{neighbour.layer}, which now borders on another backend"] = neighbour.delta_ns
        tolls = {where: ns for where, ns in tolls.items() if ns > 0}
        facts = [f"Another {duration(ns)} goes into {where}." for where, ns in tolls.items()]
        delta_ns = move.delta_ns + sum(tolls.values())
        return replace(move, delta_ns=delta_ns, evidence=(*move.evidence, *facts))


def compare(before: Samples, after: Samples) -> Comparison:
    """Each side must hold a sample."""
    old_ids, new_ids = before.setup_ids(), after.setup_ids()
    shared = ((i, j) for j in new_ids for i in old_ids if _alike(before.setups[i], after.setups[j]))
    old_id, new_id = next(shared, (old_ids[0], new_ids[0]))
    old, new = levelled(before.having("setup", old_id)), levelled(after.having("setup", new_id))
    matches = match(old.rows, new.rows)
    sides = (_sides(old, [m.before for m in matches]), _sides(new, [m.after for m in matches]))
    return Comparison(old, new, tuple(map(Pair, *sides)))


def _sides(stretch: Stretch, groups: Sequence[list[int]]) -> Iterator[Side | None]:
    typical_ns = np.median(stretch.layer_ns, axis=0).tolist()
    for columns in groups:
        if not columns:
            yield None
            continue
        main = stretch.rows[max(columns, key=typical_ns.__getitem__)]
        rows = tuple(stretch.rows[column] for column in columns)
        yield Side(rows, main, stretch.layer_ns[:, columns].sum(axis=1))


def _is_copy(row: Row) -> bool:
    """The runtime's own rows have an op but no source. Arm NN's rows have neither."""
    return not row.sources and row.op is not None


def _neighbours(rows: Sequence[Row], names: set[str]) -> set[str]:
    """The layers that run just before or after those named."""
    order = [row.name for row in rows if not _is_copy(row)]
    return {name for pair in pairwise(order) if names.intersection(pair) for name in pair}


def _alike(first: Setup, second: Setup) -> bool:
    """Whether the inputs have the same shapes. Two exports of a model may not list the same."""
    old, new = dict(first.input_shapes), dict(second.input_shapes)
    if names := old.keys() & new.keys():
        return all(old[name] == new[name] for name in names)
    return all(a == b for a, b in zip(old.values(), new.values(), strict=False))
