"""The formulas of the elementwise operators, and tables of them by their names in ONNX."""

import functools
import math
import operator
from collections.abc import Callable

from ..jit import FLOAT32, Value, fma, where
from . import maths
from .reduction import larger, smaller

Formula = Callable[..., Value]


def _safe_divisor(y: Value) -> Value:
    """`y`, with 1 in place of 0 and -1.

    Dividing by 0, or the least integer by -1, would kill the process.
    """
    return where(y.equals(0) | (y.equals(-1) & (y < 0)), 1, y)


def divide(x: Value, y: Value) -> Value:
    """x / y. An integer divided by 0 is 0, as in numpy."""
    if x.dtype.kind == "f":
        return x / y
    return where(y.equals(0), 0, where(y.equals(-1) & (y < 0), -x, x // _safe_divisor(y)))


def remainder(x: Value, y: Value) -> Value:
    """The remainder of x / y with the sign of x, as C's fmod gives it."""
    return x % (y if x.dtype.kind == "f" else _safe_divisor(y))


def modulo(x: Value, y: Value) -> Value:
    """The remainder of x / y with the sign of y, as Python's % gives it."""
    rest = remainder(x, y)
    return where(rest.differs(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def identity(x: Value) -> Value:
    return x


def weighted_sum(x: Value, alpha: Value, y: Value, beta: Value) -> Value:
    return fma(x, alpha, y * beta)


def keep_if_ordered(x: Value, first: Value, second: Value) -> Value:
    """x where first <= second, else 0. Trilu compares row and column numbers with it."""
    return where(first <= second, x, 0)


def divide_by_norm(x: Value, norm: Value) -> Value:
    """x / norm, or 0 where the norm is 0."""
    return where(norm.equals(0), 0, x / norm)


def local_response_norm(x: Value, alpha: Value, beta: Value, bias: Value, *window: Value) -> Value:
    """LRN: x / (bias + alpha * the sum of the window's squares) ** beta."""
    squares = functools.reduce(lambda total, y: fma(y, y, total), window, x.like(0))
    return x * maths.exp(maths.log(fma(squares, alpha, bias)) * -beta)


def _exponential_unit(x: Value, alpha: Value) -> Value:
    return where(x < 0, alpha * (maths.exp_of_negative(x.at_most(0)) - 1), x)


def _intrinsic(name: str) -> Formula:
    return lambda x: x.intrinsic(name)


POWERS: dict[float, Formula] = {
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / x.intrinsic("sqrt"),
    0.5: lambda x: x.intrinsic("sqrt"),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}

FLOAT_FORMULAS: dict[str, Formula] = {
    "Acos": lambda x: 2 * maths.arctangent(((1 - x) / (1 + x)).intrinsic("sqrt")),
    "Asin": lambda x: maths.arctangent(x / ((1 - x) * (1 + x)).intrinsic("sqrt")),
    "Atan": maths.arctangent,
    "Ceil": _intrinsic("ceil"),
    "Celu": lambda x, alpha: x.at_least(0) + (alpha * (maths.exp(x / alpha) - 1)).at_most(0),
    "Cos": lambda x: maths.sine(x, quarter_turns=1),
    "Elu": _exponential_unit,
    "Erf": maths.erf,
    "Exp": maths.exp,
    "Floor": _intrinsic("floor"),
    "IsInf": lambda x, up, down: x.equals(up * math.inf) | x.equals(down * -math.inf),
    "IsNaN": lambda x: x.differs(x),
    "Log": maths.log,
    "Mish": lambda x: x * maths.tanh(maths.softplus(x)),
    "Pow": lambda x, y: x.intrinsic("pow", y.to(FLOAT32)),
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
    "Reciprocal": POWERS[-1],
    "Round": _intrinsic("rint"),
    "Selu": lambda x, alpha, gamma: gamma * _exponential_unit(x, alpha),
    "Sin": maths.sine,
    "Softplus": maths.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sqrt": POWERS[0.5],
    "ThresholdedRelu": lambda x, alpha: where(x > alpha, x, 0),
}

NUMERIC_FORMULAS: dict[str, Formula] = {
    "Abs": abs,
    "Add": operator.add,
    "Div": divide,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": larger,
    "Min": smaller,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "Sub": operator.sub,
    "Sum": operator.add,
}

BITWISE_FORMULAS: dict[str, Formula] = {
    "And": operator.and_,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Not": operator.invert,
    "Or": operator.or_,
    "Xor": operator.xor,
}

ANY_TYPE_FORMULAS: dict[str, Formula] = {"Equal": Value.equals, "Where": where}
