"""Compares two runs of a network row by row, for `diff` and for `explain` across a reload."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .causes import backend_fallback, layer_slower, model_changed
from .findings import Finding
from .history.comparable_ranges import NormalisedSamples, normalise
from .history.samples import Samples, Setup
from .row_matching import RowGroup, RowPair, match_rows


@dataclass(frozen=True, slots=True)
class Comparison:
    """Two runs with their rows paired, at one input shape each: a shared one if there is any."""

    before: NormalisedSamples
    after: NormalisedSamples
    pairs: tuple[RowPair, ...]

    @property
    def same_shape(self) -> bool:
        return _same_input_shapes(self.before.samples.setup, self.after.samples.setup)

    @property
    def resized_input(self) -> bool:
        """Whether the input shapes differ between models that share at least one node."""
        return not self.same_shape and any(pair.before and pair.after for pair in self.pairs)

    @property
    def build_changed(self) -> bool:
        """Whether the model or the backends differ."""
        return self.before.samples.setup.build != self.after.samples.setup.build

    def findings(self) -> list[Finding]:
        """Return the backend fallbacks, the slower layers and the change of model."""
        both = [(p.before, p.after) for p in self.pairs if p.before and p.after]
        stayed = [(a, b) for a, b in both if a.main.backend == b.main.backend]
        growth = 1.0
        if stayed and not self.same_shape:
            growth = float(np.median([b.median_ns / a.median_ns for a, b in stayed]))
        moved = [(a, b) for a, b in both if a.main.backend != b.main.backend]
        moves = sorted(backend_fallback.compare(moved, growth), key=lambda f: -f.delta_ns)
        slower = (
            list(layer_slower.compare(self.before, self.after, stayed))
            if self.same_shape and stayed
            else []
        )
        if moves:
            adjacent = backend_fallback.adjacent_layers(
                self.after.rows, {b.main.name for _, b in moved}
            )
            moves[0] = backend_fallback.with_boundary_costs(
                moves[0], [f for f in slower if f.layer in adjacent], self.pairs
            )
            slower = [f for f in slower if f.layer not in adjacent]
        reported = {finding.layer for finding in slower}
        resized = [(a, b) for a, b in stayed if a.flops != b.flops and b.main.name not in reported]
        changed = model_changed.compare(
            self.before.samples,
            self.after.samples,
            self.pairs,
            resized if self.same_shape else [],
            growth,
        )
        return [*moves, *slower, *filter(None, [changed])]


def compare(before: Samples, after: Samples) -> Comparison:
    """Pair the rows of two runs, at a shared input shape if any. Neither run may be empty."""
    old_ids, new_ids = before.setup_ids(), after.setup_ids()
    shared = (
        (i, j)
        for j in new_ids
        for i in old_ids
        if _same_input_shapes(before.setups[i], after.setups[j])
    )
    old_id, new_id = next(shared, (old_ids[0], new_ids[0]))
    old, new = normalise(before.having("setup", old_id)), normalise(after.having("setup", new_id))
    matches = match_rows(old.rows, new.rows)
    sides = (
        _row_groups(old, [m.before for m in matches]),
        _row_groups(new, [m.after for m in matches]),
    )
    return Comparison(old, new, tuple(map(RowPair, *sides)))


def _row_groups(part: NormalisedSamples, groups: Sequence[list[int]]) -> Iterator[RowGroup | None]:
    """Yield a `RowGroup` for each list of row indices, or None for an empty list."""
    typical_ns = np.median(part.layer_ns, axis=0).tolist()
    for columns in groups:
        if not columns:
            yield None
            continue
        main = part.rows[max(columns, key=typical_ns.__getitem__)]
        rows = tuple(part.rows[column] for column in columns)
        yield RowGroup(rows, main, part.layer_ns[:, columns].sum(axis=1))


def _same_input_shapes(first: Setup, second: Setup) -> bool:
    """Whether the inputs have the same shapes. Two exports of a model may not list the same."""
    old, new = dict(first.input_shapes), dict(second.input_shapes)
    if names := old.keys() & new.keys():
        return all(old[name] == new[name] for name in names)
    return all(a == b for a, b in zip(old.values(), new.values(), strict=False))
