"""The FLOPs and bytes of a plan's rows, worked out in bulk from the sizes of its inferences."""

from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from ..model import Column, Fact, Plan
from ..model.facts import size_fact
from ..model.polynomial import Monomial, Polynomial, Size

Floats = NDArray[np.float64]


class SizedRuns(Protocol):
    """Inferences that carry their sizes as facts, as `Inferences` does."""

    def __len__(self) -> int: ...
    def fact(self, which: Fact) -> Column: ...


class RowCosts:
    """One cost of every row, as coefficients of the products of symbols. NaN stands for unknown."""

    def __init__(self, plan: Plan, cost: Literal["flops", "bytes"]) -> None:
        self._tabulate([getattr(row.formulas or row, cost) for row in plan.workloads])

    @classmethod
    def of_formulas(cls, formulas: Sequence["Size | None"]) -> "RowCosts":
        """The costs of rows that are not a plan's, from one formula each."""
        costs = cls.__new__(cls)
        costs._tabulate(formulas)
        return costs

    def _tabulate(self, formulas: Sequence["Size | None"]) -> None:
        self.known = np.array([formula is not None for formula in formulas], bool)
        """Mask of the rows that have this cost at all."""
        constants = [0 if isinstance(formula, Polynomial) else formula for formula in formulas]
        by_monomial: dict[Monomial, Floats] = {(): np.array(constants, np.float64)}
        for row, formula in enumerate(formulas):
            for monomial, factor in formula.terms if isinstance(formula, Polynomial) else ():
                if monomial not in by_monomial:
                    by_monomial[monomial] = np.zeros(len(formulas))
                by_monomial[monomial][row] += factor
        self._monomials = list(by_monomial)
        self._coefficients = np.array(list(by_monomial.values()))

    def total(self, runs: SizedRuns) -> Floats:
        """[inferences]: the cost of one call of every row, leaving out what is not known."""
        terms = self.products(runs) * np.nansum(self._coefficients, axis=1)
        return np.asarray(np.nansum(terms, axis=1))

    def each(self, runs: SizedRuns) -> Floats:
        """[inferences, rows]: the cost of one call of each row."""
        return self.of_products(self.products(runs))

    def products(self, runs: SizedRuns) -> Floats:
        """[inferences, monomials]. Costs are linear in these, so they may be summed first."""
        values = np.ones((len(runs), len(self._monomials)))
        sizes: dict[str, Floats] = {}
        for column, monomial in enumerate(self._monomials):
            for symbol in monomial:
                if symbol not in sizes:
                    given = runs.fact(size_fact(symbol))
                    sizes[symbol] = np.where(given < 0, np.nan, given)
                values[:, column] *= sizes[symbol]
        return values

    def of_products(self, products: Floats) -> Floats:
        """The rows' costs for what `products` gave, or for a sum of that over inferences."""
        missing = np.isnan(products)
        # Not `@`: BLAS would wake its threads, which then compete with the inferences.
        costs: Floats = np.einsum("...m,mr->...r", np.nan_to_num(products), self._coefficients)
        if missing.any():
            costs[missing @ (self._coefficients != 0)] = np.nan
        return costs
