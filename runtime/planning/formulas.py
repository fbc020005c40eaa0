"""Turns the symbolic sizes of a plan into the polynomials of its description."""

from typing import Any

from ...pipe.model.polynomial import Polynomial, from_terms
from ...pipe.model.structure import SymbolicShape
from ..graph import Tensors
from ..graph.sizes import Size
from .shared_description import MAX_SYMBOLS
from .sizes import axis_name


def formulas_of(tensors: Tensors) -> tuple[dict[str, SymbolicShape], dict[str, int]]:
    """Each tensor's shape as polynomials, and the size that each of their symbols stands for.

    A size that is no polynomial of the inputs' sizes is a symbol, named after its first axis.
    Past the limit on symbols it is given as unknown, like one that the data decide.
    """
    symbols: dict[str, int] = {}
    formulas: dict[Size, Any] = {}

    def formula(size: Any, place: str) -> Any:
        if type(size) is not Size:
            return size if isinstance(size, int) else -1
        if size not in formulas:
            names, used = size.symbols.names, {i for monomial, _ in size.terms for i in monomial}
            if max(used) < len(names):
                needed = {names[i]: size.symbols.symbol(i) for i in sorted(used)}
                found = from_terms(([names[i] for i in x], n) for x, n in size.terms)
            else:
                place = place if place not in symbols else f"{place}#{len(symbols)}"
                needed, found = {place: size}, Polynomial.symbol(place)
            fits = len(symbols.keys() | needed) <= MAX_SYMBOLS
            symbols.update(needed if fits else {})
            formulas[size] = found if fits else -1
        return formulas[size]

    shapes = {
        name: tuple(
            formula(size, axis_name(name, axis))
            for axis, size in enumerate((None,) if tensor.shape is None else tensor.shape)
        )
        for name, tensor in tensors.items()
    }
    return shapes, symbols
