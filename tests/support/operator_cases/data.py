"""The sizes and values from which the cases are made."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tests.support.networks import one_node

FORMS = {
    "large": "the sizes of real models",
    "small": "sizes that are quick to run in every type",
    "ties": "few distinct values",
    "empty": "a batch of none",
    "scalars": "rank 0 wherever any rank will do",
    "lists": "a list of one wherever a scalar is usual",
}
TYPES = (
    *("float32", "float16", "float64", "bool", "object"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


@dataclass
class Case:
    """One node. Models hold the inputs in the slots `constant` as initializers."""

    op: str
    inputs: tuple
    attributes: dict
    constant: tuple
    outputs: int
    opset: int
    is_typed: bool

    def model(self, constant=None):
        """The model and its feed. `constant` overrides which inputs are initializers."""
        slots = self.constant if constant is None else constant
        slots = [i for i in slots if i < len(self.inputs) and type(self.inputs[i]) is np.ndarray]
        return one_node(self.op, self.inputs, self.outputs, self.opset, slots, **self.attributes)


@lru_cache(maxsize=32)
def _noise(shape, seed):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


class Data:
    """Makes the inputs of one form and type."""

    def __init__(self, form, dtype):
        self.form, self.dtype, self._is_typed = form, np.dtype(dtype), False
        self.rng, large = np.random.default_rng(0), form == "large"
        self.n = 0 if form == "empty" else 2
        self.channels, self.side = (32, 48) if large else (4, 6)
        self.tokens, self.width, self.many = (128, 384, 8400) if large else (5, 8, 19)

    def case(self, op, *inputs, constant=(), outputs=1, opset=21, **attributes):
        is_typed, self._is_typed = self._is_typed, False
        return Case(op, inputs, attributes, tuple(constant), outputs, opset, is_typed)

    def typed(self, values):
        self._is_typed = True
        values = np.asarray(values)
        return (
            values.astype(str).astype(object) if self.dtype == object else values.astype(self.dtype)
        )

    def reals(self, *shape, seed=0):
        """float32 whatever the type."""
        x = np.asarray(_noise(shape, seed))
        return np.asarray(np.rint(x * 2) / 2) if self.form == "ties" else x

    def x(self, *shape, seed=0, positive=False):
        x = self.reals(*shape, seed=seed)
        if self.dtype.kind == "f":
            return self.typed(abs(x) + 0.5 if positive else x)
        x = np.rint(x * 3).astype(np.int64)
        if positive or self.dtype.kind == "u":
            x = abs(x) + positive
        return self.typed(x > 0 if self.dtype == bool else x)

    @property
    def image_shape(self):
        return self.n, self.channels, self.side, self.side

    @property
    def any_shape(self):
        return {"scalars": (), "lists": (1,)}.get(self.form, self.image_shape)

    def image(self, **options):
        return self.x(*self.image_shape, **options)

    def sentences(self, **options):
        return self.x(self.n, self.tokens, self.width, **options)

    def any(self, **options):
        """For an operator that takes any rank."""
        return self.x(*self.any_shape, **options)

    def weights(self, *shape, seed=1):
        scale = np.prod(shape[1:]) ** -0.5 if self.dtype.kind == "f" else 1
        return self.typed(self.x(*shape, seed=seed) * scale if scale != 1 else self.x(*shape))

    def one(self, value, dtype=None):
        """A scalar operand: of `dtype`, or else of the data's type."""
        value = [value] if self.form == "lists" else value
        return self.typed(value) if dtype is None else np.array(value, dtype)

    def places(self, size, *shape):
        """Indices along an axis of `size`, some of them negative."""
        return np.asarray(self.rng.integers(-size, max(size, 1), shape))


def ints(*values):
    return np.array(values, np.int64)
