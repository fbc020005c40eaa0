"""Scalars and vectors of the code being written, with Python's operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

DType: TypeAlias = np.dtype[Any]
Operand: TypeAlias = "Value | float"

BOOL, INT32, INT64, FLOAT32 = map(np.dtype, ("bool", "int32", "int64", "float32"))


def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    """The LLVM type of a scalar or a vector of `dtype`."""
    if dtype.kind == "f":
        element = {4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def mangled(dtype: DType, lanes: int) -> str:
    """A type as the names of intrinsics spell it."""
    element = f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return element if lanes == 1 else f"v{lanes}{element}"


def call_named(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Call an intrinsic or a function of the C library, declaring it if need be."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, operands)


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A scalar or a vector in the code being emitted.

    A scalar is broadcast to meet a vector, and a Python number takes the other side's type. Integer
    `//` and `%` round towards zero, as C's do. An address is an int64.
    """

    builder: Any
    llvm: Any
    dtype: DType
    lanes: int = 1

    def like(self, other: Operand) -> "Value":
        """A number as a value of this type and width; a scalar as a vector of this width."""
        if isinstance(other, Value):
            return other.splat(max(self.lanes, other.lanes))
        number = float(self.dtype.type(other)) if self.dtype.kind == "f" else int(other)
        return Value(self.builder, llvm_type(self.dtype)(number), self.dtype).splat(self.lanes)

    def splat(self, lanes: int) -> "Value":
        """A scalar in every lane."""
        if lanes == self.lanes:
            return self
        vector = llvm_type(self.dtype, lanes)
        if isinstance(self.llvm, ir.Constant):
            return Value(self.builder, vector([self.llvm] * lanes), self.dtype, lanes)
        first = self.builder.insert_element(vector(ir.Undefined), self.llvm, ir.IntType(32)(0))
        return Value(self.builder, first, self.dtype, lanes).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: "Value | None" = None) -> "Value":
        """The chosen lanes of this vector followed by `other`."""
        order = llvm_type(INT32, len(picks))(list(picks))
        picked = self.builder.shuffle_vector(self.llvm, (other or self).llvm, order)
        return Value(self.builder, picked, self.dtype, len(picks))

    def lane(self, index: int) -> "Value":
        if self.lanes == 1:
            return self
        element = self.builder.extract_element(self.llvm, ir.IntType(32)(index))
        return Value(self.builder, element, self.dtype)

    def to(self, dtype: DType) -> "Value":
        """Convert. A float that an integer type cannot hold gives some value of that type."""
        source, target = self.dtype, llvm_type(dtype, self.lanes)
        if dtype == source:
            return self
        if dtype == BOOL:
            return self.differs(0)
        wider = source == BOOL or dtype.itemsize > source.itemsize
        if source.kind == "f" and dtype.kind != "f":
            whole = INT32 if dtype.itemsize < 4 else dtype
            convert = self.builder.fptosi if whole.kind == "i" else self.builder.fptoui
            converted = convert(self.llvm, llvm_type(whole, self.lanes))
            return Value(self.builder, converted, whole, self.lanes).to(dtype)
        if source.kind == "f":
            name = "fpext" if wider else "fptrunc"
        elif dtype.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = ("sext" if source.kind == "i" else "zext") if wider else "trunc"
        return self._with(getattr(self.builder, name)(self.llvm, target), dtype)

    def view(self, dtype: DType) -> "Value":
        """The same bits as another type, in as many lanes as they make."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        cast = self.builder.bitcast(self.llvm, llvm_type(dtype, lanes))
        return Value(self.builder, cast, dtype, lanes)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        """LLVM's function of that name, such as `sqrt`, whose operands are all of one type."""
        first, *rest = _alike(self, *others)
        name = f"llvm.{name}.{mangled(first.dtype, first.lanes)}"
        operands = [value.llvm for value in (first, *rest)]
        return first._with(call_named(self.builder, name, first.llvm.type, *operands))

    def at_least(self, bound: Operand) -> "Value":
        """The maximum of this and `bound`. A NaN here stays, and one in `bound` is ignored."""
        return where(self < bound, bound, self)

    def at_most(self, bound: Operand) -> "Value":
        return where(self > bound, bound, self)

    def clip(self, low: Operand, high: Operand) -> "Value":
        return self.at_least(low).at_most(high)

    def equals(self, other: Operand) -> "Value":
        return self._compare("==", other)

    def differs(self, other: Operand) -> "Value":
        return ~self.equals(other)

    def _with(self, llvm: Any, dtype: DType | None = None) -> "Value":
        return Value(self.builder, llvm, self.dtype if dtype is None else dtype, self.lanes)

    def _apply(self, other: Operand, real: str, signed: str, unsigned: str = "") -> "Value":
        left, right = _alike(self, other)
        name = {"f": real, "i": signed}.get(self.dtype.kind, unsigned or signed)
        return left._with(getattr(self.builder, name)(left.llvm, right.llvm))

    def _compare(self, relation: str, other: Operand) -> "Value":
        left, right = _alike(self, other)
        name = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(self.dtype.kind, "icmp_unsigned")
        return left._with(getattr(self.builder, name)(relation, left.llvm, right.llvm), BOOL)

    def __add__(self, other: Operand) -> "Value":
        return self._apply(other, "fadd", "add")

    def __sub__(self, other: Operand) -> "Value":
        return self._apply(other, "fsub", "sub")

    def __mul__(self, other: Operand) -> "Value":
        return self._apply(other, "fmul", "mul")

    def __truediv__(self, other: Operand) -> "Value":
        return self._apply(other, "fdiv", "sdiv", "udiv")

    def __mod__(self, other: Operand) -> "Value":
        return self._apply(other, "frem", "srem", "urem")

    def __and__(self, other: Operand) -> "Value":
        return self._apply(other, "", "and_")

    def __or__(self, other: Operand) -> "Value":
        return self._apply(other, "", "or_")

    def __xor__(self, other: Operand) -> "Value":
        return self._apply(other, "", "xor")

    def __lshift__(self, other: Operand) -> "Value":
        return self._apply(other, "", "shl")

    def __rshift__(self, other: Operand) -> "Value":
        return self._apply(other, "", "ashr", "lshr")

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    __radd__, __rmul__ = __add__, __mul__
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__

    def __neg__(self) -> "Value":
        return self._with(self.builder.fneg(self.llvm)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ (1 if self.dtype == BOOL else -1)

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("<", other)

    def __le__(self, other: Operand) -> "Value":
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._compare(">=", other)


def _alike(*operands: Operand) -> list[Value]:
    """The operands as values of one type and width. Raises TypeError if their types differ."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    if any(value.dtype != values[0].dtype for value in values):
        raise TypeError(f"operands of types {[value.dtype.name for value in values]}")
    widest = max(values, key=lambda value: value.lanes)
    return [widest.like(operand) for operand in operands]


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    """`yes` in the lanes where the condition holds, else `no`. One of them must be a Value."""
    first, second = (x.splat(max(x.lanes, condition.lanes)) for x in _alike(yes, no))
    chosen = condition.builder.select(condition.llvm, first.llvm, second.llvm)
    return Value(condition.builder, chosen, first.dtype, first.lanes)


def fma(x: Value, y: Operand, z: Operand) -> Value:
    """x * y + z, in one instruction where the processor has it."""
    return x.intrinsic("fmuladd", y, z)
