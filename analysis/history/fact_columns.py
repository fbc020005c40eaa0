"""The facts of a network's inferences as the rows of matrices, so that none needs naming."""

from collections.abc import Sequence

import numpy as np

from ...pipe.model import NOT_MEASURED, Column, Fact, Inferences
from ...pipe.model.facts import MAX_FACTS, size_fact


class FactTable:
    """Gives each fact a row in the order of first appearance, for at most `MAX_FACTS` of them.

    An older matrix thus lacks only the last rows, which `padded` adds.
    """

    def __init__(self) -> None:
        self.rows: dict[Fact, int] = {}
        self.summed: dict[Fact, int] = {}
        """The facts that add up, with their rows. Each has two rows in `addends`, in this order."""

    def values(self, plans: Sequence[Inferences]) -> Column:
        """Return the facts of all these runs as [facts, inferences], without the plans' sizes."""
        given = []
        for runs in plans:
            sizes = set(map(size_fact, runs.plan.symbols))
            facts = runs.all_facts.items()
            given.append({self._row(fact): column for fact, column in facts if fact not in sizes})
        values = np.full((len(self.rows), sum(map(len, plans))), NOT_MEASURED, np.int64)
        first = 0
        for runs, columns in zip(plans, given, strict=True):
            for row, column in columns.items():
                if row is not None:
                    values[row, first : first + len(runs)] = column
            first += len(runs)
        return values

    def addends(self, values: Column) -> Column:
        """Return two rows for each summed fact: its value or 0, and 1 where it was measured."""
        summed = values[list(self.summed.values())]
        addends = np.empty((2 * len(summed), values.shape[1]), np.int64)
        addends[0::2], addends[1::2] = np.maximum(summed, 0), summed >= 0
        return addends

    def _row(self, fact: Fact) -> int | None:
        if fact not in self.rows and len(self.rows) < MAX_FACTS:
            self.rows[fact] = len(self.rows)
            if fact.combine == "sum":
                self.summed[fact] = self.rows[fact]
        return self.rows.get(fact)


def padded(matrix: Column, rows: int, value: int) -> Column:
    """Return the matrix with rows of `value` added, so that it has `rows` rows."""
    if len(matrix) == rows:
        return matrix
    return np.vstack([matrix, np.full((rows - len(matrix), matrix.shape[1]), value, np.int64)])
