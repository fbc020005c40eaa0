"""The FLOPs and bytes of a plan's rows, worked out in bulk from the sizes of its inferences."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..model import Inferences, Plan
from ..model.facts import size_fact
from ..model.polynomial import Monomial, terms_of

Floats = NDArray[np.float64]


class RowCosts:
    """One cost of every row, as coefficients of the products of symbols. NaN stands for unknown."""

    def __init__(self, plan: Plan, cost: Literal["flops", "bytes"]) -> None:
        formulas = [getattr(row.formulas or row, cost) for row in plan.workloads]
        self.known = np.array([formula is not None for formula in formulas], bool)
        """Mask of the rows that have this cost at all."""
        by_monomial: dict[Monomial, Floats] = {(): np.where(self.known, 0.0, np.nan)}
        for row in np.flatnonzero(self.known).tolist():
            for monomial, factor in terms_of(formulas[row]):
                if monomial not in by_monomial:
                    by_monomial[monomial] = np.zeros(len(formulas))
                by_monomial[monomial][row] += factor
        self._monomials = list(by_monomial)
        self._coefficients = np.array(list(by_monomial.values()))

    def each(self, runs: Inferences) -> Floats:
        """[inferences, rows]: the cost of one call of each row."""
        return self.of_products(self.products(runs))

    def products(self, runs: Inferences) -> Floats:
        """[inferences, monomials]. Costs are linear in these, so they may be summed first."""
        values = np.ones((len(runs), len(self._monomials)))
        for column, monomial in enumerate(self._monomials):
            for symbol in monomial:
                sizes = runs.fact(size_fact(symbol))
                values[:, column] *= np.where(sizes < 0, np.nan, sizes)
        return values

    def of_products(self, products: Floats) -> Floats:
        """The rows' costs for what `products` gave, or for a sum of that over inferences."""
        missing = np.isnan(products)
        # Not `@`: BLAS would wake its threads, which then compete with the inferences.
        costs: Floats = np.einsum("...m,mr->...r", np.nan_to_num(products), self._coefficients)
        if missing.any():
            costs[missing @ (self._coefficients != 0)] = np.nan
        return costs
