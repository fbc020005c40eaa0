"""Finds symbols and formulas that give every set of shapes seen so far, exactly.

It serves a source that can observe its tensors' shapes but cannot derive them. Sizes that have
always been equal form a class. One that varies is a symbol, or a formula of the inputs' symbols.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from .model import Column
from .model.polynomial import Monomial, Polynomial, Size, evaluate, from_terms
from .model.structure import Shape, SymbolicShape
from .pacing import paced

MAX_OBSERVATIONS = 256
"""A formula is guessed only while all observations are kept, so that it fits every one of them."""
_MAX_FACTORS, _MAX_FORMULA_SYMBOLS = 3, 8
_MAX_NAME = 180

_Values = tuple[int, ...]
"""What one size has been, in each observation."""


class ShapeFitter:
    """Generalises the shapes of a fixed list of tensors, one observation at a time.

    `shapes` is the first observation, by tensor name; a size of -1 is unknown. `inputs` has the
    declared shape of each tensor that is an input, in which a string names a size.
    """

    def __init__(
        self, shapes: Mapping[str, Shape], inputs: Mapping[str, Sequence[object] | None]
    ) -> None:
        self._ranks = {name: len(shape) for name, shape in shapes.items()}
        self._inputs = inputs
        firsts, classes = np.unique(_flat(shapes.values()), return_inverse=True)
        self._classes = classes
        """The class of each size, with all the shapes laid end to end."""
        self._members = np.unique(classes, return_index=True)[1]
        """One size of each class."""
        self._formulas: list[Size] = firsts.tolist()
        self._observations: dict[tuple[int, ...], None] = {tuple(firsts.tolist()): None}
        self._complete = True
        self._symbols: dict[str, int] = {}
        self.sizes: dict[str, int] = {}
        """Each symbol's value in the latest observation. The inputs' symbols come first."""

    def observe(self, shapes: Iterable[Shape]) -> bool:
        """Take the same tensors' shapes, in the same order and of the same ranks.

        Returns whether the formulas fitted. If not, they have been refined so that they do.
        """
        flat = _flat(shapes)
        values = flat[self._members]
        by_class = tuple(values.tolist())
        self.sizes = {symbol: by_class[index] for symbol, index in self._symbols.items()}
        fits = values[self._classes].tobytes() == flat.tobytes() and all(
            _value(formula, self.sizes) == value
            for formula, value in zip(self._formulas, by_class, strict=True)
        )
        if not fits:
            self._refine(flat.tolist())
        elif len(self._observations) < MAX_OBSERVATIONS:
            self._observations[by_class] = None
        elif by_class not in self._observations:
            self._complete = False
        return fits

    def shapes(self) -> dict[str, SymbolicShape]:
        """Each tensor's shape in terms of the symbols."""
        sizes = map(self._formulas.__getitem__, self._classes.tolist())
        ranks = paced(self._ranks.items())
        return {name: tuple(itertools.islice(sizes, rank)) for name, rank in ranks}

    def _refine(self, flat: list[int]) -> None:
        """Split the classes by these sizes, and find a formula or a symbol for each."""
        old_classes, history = self._classes.tolist(), list(zip(*self._observations, strict=True))
        old_symbols = {index: symbol for symbol, index in self._symbols.items()}
        numbers: dict[tuple[int, int], int] = {}
        classes, members, columns = [0] * len(flat), [], []
        formulas: list[Size] = []
        symbols: dict[str, int] = {}
        free: dict[str, _Values] = {}
        for place, name, is_input in paced(self._places()):
            key = old, value = old_classes[place], flat[place]
            if key not in numbers:
                numbers[key], values = len(numbers), (*history[old], value)
                earlier = self._formulas[old]
                if isinstance(earlier, int) and earlier == value:
                    formula: Size | None = value
                elif is_input or min(values) < 0:
                    formula = None
                else:
                    known = [] if old in old_symbols else [earlier]
                    guesses = _guesses(values, free) if self._complete else ()
                    tried = itertools.chain(known, guesses)
                    formula = next((x for x in tried if _fits(x, values, free)), None)
                if formula is None:
                    name = name if name not in symbols else f"{name}#{place}"
                    formula, symbols[name] = Polynomial.symbol(name), numbers[key]
                    if is_input:
                        free[name] = values
                members.append(place)
                columns.append(values)
                formulas.append(formula)
            classes[place] = numbers[key]
        self._classes, self._members = np.array(classes), np.array(members)
        self._formulas, self._symbols = formulas, symbols
        self._observations = dict.fromkeys(zip(*columns, strict=True))
        self.sizes = {symbol: columns[index][-1] for symbol, index in symbols.items()}

    def _places(self) -> Iterator[tuple[int, str, bool]]:
        """Each size's place, the name it would have as a symbol, and whether it is an input's.

        A class takes the name of its first size, so the order is: the sizes that the model names,
        the inputs' other sizes, and the rest. A name thus means the same after every refinement.
        """
        named: dict[str, int] = {}
        others: list[tuple[int, str, bool]] = []
        axes = ((name, axis) for name, rank in self._ranks.items() for axis in range(rank))
        for place, (tensor, axis) in paced(enumerate(axes)):
            declared = self._inputs.get(tensor) or ()
            name = declared[axis] if axis < len(declared) else None
            if isinstance(name, str) and name and name[:_MAX_NAME] not in named:
                named[name[:_MAX_NAME]] = place
            else:
                others.append((place, f"{tensor[-_MAX_NAME:]}[{axis}]", tensor in self._inputs))
        yield from ((place, name, True) for name, place in named.items())
        yield from sorted(others, key=lambda entry: not entry[2])


def _flat(shapes: Iterable[Shape]) -> Column:
    return np.fromiter(itertools.chain.from_iterable(shapes), np.int64)


def _value(formula: Size, sizes: Mapping[str, int]) -> int:
    return -1 if (value := evaluate(formula, sizes)) is None else value


def _guesses(values: _Values, free: Mapping[str, _Values]) -> Iterator[Size]:
    """Formulas that give the largest of `values`: multiples of products, then sums."""
    at = values.index(largest := max(values))
    sizes = {name: free[name][at] for name in itertools.islice(free, _MAX_FORMULA_SYMBOLS)}
    products: Iterable[Monomial] = itertools.chain.from_iterable(
        itertools.combinations_with_replacement(sizes, count + 1) for count in range(_MAX_FACTORS)
    )
    for symbols in products:
        if (product := math.prod(sizes[name] for name in symbols)) > 0 and not largest % product:
            yield from_terms([(symbols, largest // product)])
    for a, b in itertools.combinations(sizes, 2):
        yield from_terms([((a,), 1), ((b,), 1)])
    for name, size in sizes.items():
        yield from_terms([((name,), 1), ((), largest - size)])


def _fits(formula: Size, values: _Values, free: Mapping[str, _Values]) -> bool:
    return all(
        evaluate(formula, {name: column[at] for name, column in free.items()}) == value
        for at, value in enumerate(values)
    )
