"""Pairs the rows of two plans by the model's own nodes, however each plan has fused them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .history.samples import Floats, Row


@dataclass(frozen=True, slots=True)
class Side:
    """The rows of one run that cover some nodes of the model."""

    rows: tuple[Row, ...]
    main: Row
    """The costliest of them."""
    times_ns: Floats

    @property
    def median_ns(self) -> float:
        return float(np.median(self.times_ns))

    @property
    def flops(self) -> int | None:
        return self.main.flops


@dataclass(frozen=True, slots=True)
class Match:
    """The fewest rows on each side that cover the same nodes. One side may have none."""

    before: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)


def match(before: Sequence[Row], after: Sequence[Row]) -> list[Match]:
    """In the order of `after`, then those of `before` alone. A row with no source goes by name."""
    rows = [*after, *before]
    leaders = list(range(len(rows)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    owners: dict[str, int] = {}
    for index, row in enumerate(rows):
        for node in row.sources or (row.name,):
            leaders[leader(index)] = leader(owners.setdefault(node, index))

    matches: dict[int, Match] = {}
    for index in range(len(rows)):
        found = matches.setdefault(leader(index), Match())
        if index < len(after):
            found.after.append(index)
        else:
            found.before.append(index - len(after))
    return list(matches.values())
