"""Arithmetic on polynomials with whole coefficients, in numbered variables."""

from collections.abc import Iterable

Monomial = tuple[int, ...]
"""The variables that are multiplied, in rising order. The empty one is 1."""
Terms = tuple[tuple[Monomial, int], ...]
"""Each monomial with its coefficient, sorted, so that equal polynomials compare equal."""


def collected(terms: Iterable[tuple[Monomial, int]]) -> Terms:
    """The sum of some terms."""
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    return tuple(sorted([term for term in sums.items() if term[1]]))


def product(left: Terms, right: Terms) -> Terms:
    return collected([(tuple(sorted(a + b)), m * n) for a, m in left for b, n in right])


def exact_quotient(dividend: Terms, divisor: Terms) -> Terms | None:
    """The quotient by long division; None if that leaves a remainder."""
    lead, scale = max(divisor, key=_degree)
    quotient = []
    while dividend:
        monomial, factor = max(dividend, key=_degree)
        rest = list(monomial)
        if factor % scale or any(lead.count(x) > monomial.count(x) for x in lead):
            return None
        for variable in lead:
            rest.remove(variable)
        quotient.append((tuple(rest), factor // scale))
        dividend = collected(dividend + product(((tuple(rest), -factor // scale),), divisor))
    return collected(quotient)


def _degree(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    """A key that orders monomials in a way that multiplication preserves."""
    return len(term[0]), term[0][::-1]
