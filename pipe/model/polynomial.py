"""Sizes and costs as polynomials over a plan's symbols."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

Monomial = tuple[str, ...]
"""Symbols that are multiplied, in sorted order. The empty one is 1."""

Size: TypeAlias = "int | Polynomial"


@dataclass(frozen=True, slots=True)
class Polynomial:
    """A sum of products of symbols, with whole coefficients: `2 * batch * length + 8`.

    Make one with `Polynomial.symbol`, `+`, `-` and `*`. A result with no symbol left is an `int`.
    A size that is no polynomial, such as a rounded half of another, is a symbol of its own.
    """

    terms: tuple[tuple[Monomial, int], ...]

    @classmethod
    def symbol(cls, name: str) -> "Polynomial":
        return cls((((name,), 1),))

    def __add__(self, other: Size) -> Size:
        return from_terms((*self.terms, *terms_of(other)))

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __mul__(self, other: Size) -> Size:
        return from_terms((a + b, m * n) for a, m in self.terms for b, n in terms_of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __str__(self) -> str:
        products = (
            "*".join(symbols if symbols and factor == 1 else (str(factor), *symbols))
            for symbols, factor in reversed(self.terms)
        )
        return " + ".join(products).replace("+ -", "- ")


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    """Each product of symbols with its coefficient."""
    return size.terms if isinstance(size, Polynomial) else (((), int(size)),)


def from_terms(terms: Iterable[tuple[Iterable[str], int]]) -> Size:
    """The sum of these terms, in the one form in which equal sizes compare equal."""
    sums: Counter[Monomial] = Counter()
    for symbols, factor in terms:
        sums[tuple(sorted(symbols))] += factor
    kept = tuple(sorted((symbols, factor) for symbols, factor in sums.items() if factor))
    return Polynomial(kept) if any(symbols for symbols, _ in kept) else sums[()]


def evaluate(size: Size, values: Mapping[str, int]) -> int | None:
    """The size for these values of its symbols; None if one is missing or was not measured."""
    if not isinstance(size, Polynomial):
        return size
    total = 0
    for symbols, term in size.terms:
        for symbol in symbols:
            if (value := values.get(symbol, -1)) < 0:
                return None
            term *= value
        total += term
    return total
