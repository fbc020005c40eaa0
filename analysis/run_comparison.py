"""Compares two runs of a network row by row, for `diff` and for `explain` across a reload."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .causes import backend_fallback, layer_slower, model_changed
from .findings import Finding
from .history.comparable_ranges import NormalisedSamples, normalise
from .history.samples import Samples
from .history.setups import InputShapes
from .row_matching import RowGroup, RowPair, match_rows


@dataclass(frozen=True, slots=True)
class Comparison:
    """Two runs with their rows paired, at one input shape each: a shared one if there is any."""

    before: NormalisedSamples
    after: NormalisedSamples
    pairs: tuple[RowPair, ...]

    @property
    def same_shape(self) -> bool:
        old, new = (side.samples.shape.input_shapes for side in (self.before, self.after))
        return _comparable(old, _names(new)) == _comparable(new, _names(old))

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
    old_id, new_id = _shared_shape(before, after) or (before.shape_ids()[0], after.shape_ids()[0])
    old, new = normalise(before.having("shape", old_id)), normalise(after.having("shape", new_id))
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


def _shared_shape(before: Samples, after: Samples) -> tuple[int, int] | None:
    """Return the ids on both sides of the commonest shape of `after` that `before` has too."""
    old, new = ({i: s.shapes[i].input_shapes for i in s.shape_ids()} for s in (before, after))
    ranks = {i: rank for rank, i in enumerate(old)}
    old_names = set(map(_names, old.values()))
    commonest = {
        (names, _names(old[i]), _comparable(old[i], names)): i
        for names in set(map(_names, new.values()))
        for i in reversed(old)
    }
    for j, shapes in new.items():
        keys = ((_names(shapes), names, _comparable(shapes, names)) for names in old_names)
        if found := [commonest[key] for key in keys if key in commonest]:
            return min(found, key=ranks.__getitem__), j
    return None


def _names(shapes: InputShapes) -> tuple[str, ...]:
    return tuple(name for name, _ in shapes)


def _comparable(shapes: InputShapes, other_names: tuple[str, ...]) -> tuple[object, ...]:
    """Return the shapes of the inputs that another model has too: by name, or else by position.

    Two exports of a model may not list the same inputs.
    """
    shared = sorted((name, shape) for name, shape in shapes if name in other_names)
    return tuple(shared or (shape for _, shape in shapes[: len(other_names)]))
