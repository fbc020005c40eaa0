"""`Size`, a whole number over symbols, and `Estimate`, a fraction of one."""

from fractions import Fraction
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

from .terms import Terms, collected, product

if TYPE_CHECKING:
    from .symbols import Symbols


class NumberNeeded(Exception):
    """Planning needs the value of a size that is symbolic."""


class Size:
    """A polynomial in a plan's atoms, which lies between `low` and `high`.

    `Symbols` makes each polynomial once, so equal expressions are the same object. A result with
    no symbol left is an `int`.
    """

    __slots__ = ("_products", "_sums", "example", "high", "low", "quotients", "symbols", "terms")

    def __init__(self, symbols: "Symbols", terms: Terms, example: int, low: int, high: int) -> None:
        self.symbols, self.terms, self.example = symbols, terms, example
        self.low, self.high = low, high
        self._sums: dict[Any, Any] = {0: self}
        self._products: dict[Any, Any] = {0: 0, 1: self}
        self.quotients: dict[Any, Any] = {1: self}

    def __add__(self, other: Any) -> Any:
        if type(other) is not Size and type(other) is not int:
            return self + int(other) if isinstance(other, Integral) else Estimate(self) + other
        if (found := self._sums.get(other)) is None:
            found = self._sums[other] = self.symbols.size(collected(self.terms + terms_of(other)))
        return found

    def __mul__(self, other: Any) -> Any:
        if type(other) is not Size and type(other) is not int:
            return self * int(other) if isinstance(other, Integral) else Estimate(self) * other
        if (found := self._products.get(other)) is None:
            found = self._products[other] = self.symbols.size(product(self.terms, terms_of(other)))
        return found

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return self * -1 + other

    def __floordiv__(self, other: Any) -> Any:
        other = _whole(other)
        if (found := self.quotients.get(other)) is None:
            found = self.quotients[other] = self.symbols.quotient(self, other)
        return found

    def __rfloordiv__(self, other: Any) -> Any:
        return self.symbols.quotient(_whole(other), self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __truediv__(self, other: Any) -> Any:
        return Estimate(self) / other

    def __pow__(self, exponent: int) -> Any:
        return self * self ** (exponent - 1) if exponent > 0 else 1

    def __or__(self, bit: int) -> Any:
        if bit < 1 or bit & (bit - 1):
            self._refuse()
        return self // (2 * bit) * 2 * bit + bit + self % bit

    def __ge__(self, other: Any) -> bool:
        return _is_not_negative(self - other)

    def __le__(self, other: Any) -> bool:
        return _is_not_negative(self * -1 + other)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __eq__(self, other: object) -> bool:
        if isinstance(other, float | Estimate):
            self._refuse()
        return self is other or (isinstance(other, Size | Integral) and not self - other)

    def __bool__(self) -> bool:
        return self.low > 0 or self.high < 0 or not self.symbols.is_zero(self)

    __hash__ = object.__hash__

    def _refuse(self, *_: object) -> NoReturn:
        raise NumberNeeded(f"a number is needed for the size {self}")

    __index__ = __int__ = __float__ = __rtruediv__ = _refuse

    def __format__(self, _: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return self.symbols.spell(self)


class Estimate:
    """A size times a fraction, such as a count of cycles. The fraction is not exact."""

    __slots__ = ("denominator", "numerator")

    def __init__(self, numerator: Any, denominator: int = 1) -> None:
        self.numerator, self.denominator = numerator, denominator

    def __add__(self, other: Any) -> "Estimate":
        above, below = _as_fraction(other)
        return Estimate(self.numerator * below + above * self.denominator, self.denominator * below)

    def __mul__(self, other: Any) -> "Estimate":
        above, below = _as_fraction(other)
        return Estimate(self.numerator * above, self.denominator * below)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: float) -> "Estimate":
        return self * (1 / other)

    def __floordiv__(self, other: int) -> Any:
        return self.numerator // (self.denominator * other)

    def __ge__(self, other: Any) -> bool:
        return _is_not_negative(self + other * -1)

    def __le__(self, other: Any) -> bool:
        return _is_not_negative(self * -1 + other)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def _refuse(self, *_: object) -> NoReturn:
        raise NumberNeeded(f"a number is needed for a fraction of {self.numerator}")

    __eq__ = __bool__ = __int__ = __float__ = _refuse


def terms_of(size: Any) -> Terms:
    return size.terms if type(size) is Size else (((), size),)


def _whole(number: Any) -> Any:
    if type(number) is Size:
        return number
    if not isinstance(number, Integral):
        raise NumberNeeded(f"a size cannot be divided by {number!r}")
    return int(number)


def _as_fraction(number: Any) -> tuple[Any, int]:
    if isinstance(number, Size):
        return number, 1
    if isinstance(number, Estimate | int):
        return number.numerator, number.denominator
    if not isinstance(number, float) or number - number != 0:
        raise NumberNeeded(f"a size cannot be combined with {number!r}")
    return Fraction(number).limit_denominator(1 << 12).as_integer_ratio()


def _is_not_negative(number: Any) -> bool:
    if type(number) is Estimate:
        number = number.numerator
    if type(number) is not Size:
        return bool(number >= 0)
    return number.low >= 0 or (number.high >= 0 and number.symbols.is_not_negative(number))
