"""Pairs the rows of two plans by the model's own nodes, however each plan has fused them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .history.samples import Floats
from .history.setups import Row


@dataclass(frozen=True, slots=True)
class RowGroup:
    """The rows of one run that together cover a set of the model's nodes."""

    rows: tuple[Row, ...]
    main: Row
    """The most expensive row, which gives the group its name and backend."""
    columns: list[int]
    """The rows' places in their plan."""
    times_ns: Floats
    """The sum of the rows' times in each sample."""
    median_ns: float

    @property
    def flops(self) -> int | None:
        return self.main.flops


@dataclass(frozen=True, slots=True)
class RowPair:
    """The rows that cover the same nodes in two runs. A side is None if that run lacks them."""

    before: RowGroup | None
    after: RowGroup | None

    @property
    def moved(self) -> bool:
        """Whether both runs have these nodes, on different backends."""
        return bool(
            self.before and self.after and self.before.main.backend != self.after.main.backend
        )


@dataclass(frozen=True, slots=True)
class RowMatch:
    """Indices of the fewest rows on each side that cover the same nodes. A side may be empty."""

    before: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)


def match_rows(before: Sequence[Row], after: Sequence[Row]) -> list[RowMatch]:
    """Group the rows of two plans by the nodes that they cover, or by name if those are unknown.

    The matches come in the order of `after`, followed by those that only `before` has.
    """
    # Union-find over the rows of both plans: rows that share a node are joined.
    rows = [*after, *before]
    parents = list(range(len(rows)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    owners: dict[str, int] = {}
    for index, row in enumerate(rows):
        for node in row.sources or (row.name,):
            parents[root(index)] = root(owners.setdefault(node, index))

    matches: dict[int, RowMatch] = {}
    for index in range(len(rows)):
        found = matches.setdefault(root(index), RowMatch())
        if index < len(after):
            found.after.append(index)
        else:
            found.before.append(index - len(after))
    return list(matches.values())


def unmatched(pairs: Sequence[RowPair], copies: bool) -> tuple[list[RowGroup], list[RowGroup]]:
    """Return the added and the removed rows: copies if `copies`, and otherwise the model's own."""
    added = [p.after for p in pairs if p.after and not p.before]
    removed = [p.before for p in pairs if p.before and not p.after]
    return (
        [side for side in added if is_copy(side.main) == copies],
        [side for side in removed if is_copy(side.main) == copies],
    )


def is_copy(row: Row) -> bool:
    """Whether the runtime inserted this row, such as a copy between backends.

    Such a row has an op but no source node. Arm NN's rows have neither.
    """
    return not row.sources and row.op is not None
