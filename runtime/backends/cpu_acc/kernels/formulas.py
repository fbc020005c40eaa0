"""What each elementwise operator makes of its operands, by its name in ONNX."""

import math
import operator
from collections.abc import Callable

from ..jit import FLOAT32, Value, where
from . import maths
from .reduction import larger, smaller

Formula = Callable[..., Value]


def _safe_divisor(y: Value) -> Value:
    """Dividing by 0, or the least integer by -1, would kill the process."""
    return where(y.equals(0) | (y.equals(-1) & (y < 0)), 1, y)


def divide(x: Value, y: Value) -> Value:
    """An integer divided by 0 is 0, as in numpy."""
    if x.dtype.kind == "f":
        return x / y
    return where(y.equals(0), 0, where(y.equals(-1) & (y < 0), -x, x // _safe_divisor(y)))


def remainder(x: Value, y: Value) -> Value:
    """With the sign of x."""
    return x % (y if x.dtype.kind == "f" else _safe_divisor(y))


def modulo(x: Value, y: Value) -> Value:
    """With the sign of y."""
    rest = remainder(x, y)
    return where(rest.differs(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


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

OF_FLOATS: dict[str, Formula] = {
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

OF_NUMBERS: dict[str, Formula] = {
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

OF_BITS: dict[str, Formula] = {
    "And": operator.and_,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Not": operator.invert,
    "Or": operator.or_,
    "Xor": operator.xor,
}

OF_ANYTHING: dict[str, Formula] = {"Equal": Value.equals, "Where": where}
