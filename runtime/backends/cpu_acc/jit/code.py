"""Emits the body of a kernel: control flow, memory access and calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from .isa import InstructionSet
from .value import BOOL, FLOAT32, INT32, INT64, DType, Value, call_named, llvm_type, mangled, where

Index = Value | int

_POINTER, _BYTE, _INT = ir.PointerType(), ir.IntType(8), ir.IntType(32)
_UINT8 = np.dtype("uint8")


class Variable:
    """A value that changes as the code runs. LLVM keeps it in a register."""

    def __init__(self, slot: Any, initial: Value) -> None:
        self._slot, self._model = slot, initial
        self.value = initial

    @property
    def value(self) -> Value:
        model = self._model
        return Value(model.builder, model.builder.load(self._slot), model.dtype, model.lanes)

    @value.setter
    def value(self, new: Value) -> None:
        self._model.builder.store(self._model.like(new).llvm, self._slot)


@dataclass(frozen=True, slots=True)
class Words:
    """A table of int64, given to a kernel as a list or as a view."""

    code: "Code"
    address: Value

    def __getitem__(self, index: Index) -> Value:
        return self.code.load(self.address, INT64, offset=index * 8)

    def __setitem__(self, index: Index, value: Value) -> None:
        self.code.store(self.address, value, offset=index * 8)

    def real(self, index: Index) -> Value:
        """Read an entry that was given as a Python float, as a float32."""
        return self[index].to(INT32).view(FLOAT32)

    def after(self, count: Index) -> "Words":
        """The rest of the table, after `count` entries."""
        return Words(self.code, self.address + count * 8)


@dataclass(frozen=True, slots=True)
class Span:
    """One vector's worth of a row, from element `index`. Masked lanes touch no memory."""

    code: "Code"
    index: Value
    lanes: int
    mask: Value | None = None

    def load(self, row: Value, dtype: DType = FLOAT32, fill: float = 0) -> Value:
        offset = self.index * dtype.itemsize
        return self.code.load(row, dtype, self.lanes, offset=offset, mask=self.mask, fill=fill)

    def store(self, row: Value, value: Value) -> None:
        offset = self.index * value.dtype.itemsize
        self.code.store(row, value.splat(self.lanes), offset=offset, mask=self.mask)

    def fill_masked(self, value: Value, fill: float) -> Value:
        """The value, with `fill` in the lanes beyond the row."""
        return value if self.mask is None else where(self.mask, value, fill)


class Code:
    """The builder through which a kernel emits its code.

    Offsets and strides count bytes, and nothing need be aligned.
    """

    first: Value
    end: Value
    """A kernel's share of its step's tasks."""
    scratch: Value
    """Memory that belongs to the thread until the kernel returns."""

    def __init__(self, function: Any, isa: InstructionSet) -> None:
        self.isa = isa
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.before_return: Callable[[], None] = lambda: None

    def constant(self, number: float, dtype: DType = INT64, lanes: int = 1) -> Value:
        return Value(self.builder, None, dtype, lanes).like(number)

    def vector(self, numbers: Sequence[int], dtype: DType = INT64) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        lanes = len(numbers)
        return Value(self.builder, llvm_type(dtype, lanes)(list(numbers)), dtype, lanes)

    def variable(self, initial: Index) -> Variable:
        value = self._integer(initial)
        return Variable(self._allocate(value.llvm.type), value)

    def stack(self, size: int) -> Value:
        """Reserve `size` bytes on the stack until the function returns, and give their address."""
        slot = self._allocate(ir.ArrayType(_BYTE, size))
        slot.align = 64
        return Value(self.builder, self.builder.ptrtoint(slot, llvm_type(INT64)), INT64)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        """Emit an `if`: the body of the `with` runs only if the condition holds."""
        block: AbstractContextManager[None] = self.builder.if_then(condition.llvm)
        return block

    def branches(self, condition: Value) -> Iterator[bool]:
        """Emit an `if` and its `else`: the body of the `for` is emitted for True, then False."""
        with self.builder.if_else(condition.llvm) as blocks:
            for holds, block in zip((True, False), blocks, strict=True):
                with block:
                    yield holds

    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emit a `while` loop: the body of the `for` runs while the condition holds."""
        body, after = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(condition().llvm, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition().llvm, body, after)
        self.builder.position_at_end(after)

    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """Emit a counted loop, upwards."""
        counter = self.variable(start)
        for _ in self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def tasks(self) -> Iterator[Value]:
        """Loop over the tasks that this call of the kernel was given."""
        return self.range(self.first, self.end)

    def grouped_tasks(self, size: Value) -> Iterator[tuple[Value, Iterator[Value]]]:
        """Loop over the tasks in groups of `size`, yielding a group and a loop over its members.

        This saves a division for each task.
        """
        for group in self.range(self.first // size, (self.end + size - 1) // size):
            base = group * size
            yield (
                group,
                self.range((self.first - base).at_least(0), (self.end - base).at_most(size)),
            )

    def spans(self, count: Value, lanes: int = 0, start: Index = 0) -> Iterator[Span]:
        """Loop over a row in whole vectors, and then a masked one for the rest.

        `start` is a whole number of vectors. The body is emitted twice.
        """
        lanes = lanes or self.isa.lanes
        whole = count & -lanes
        for index in self.range(start, whole, lanes):
            yield Span(self, index, lanes)
        if lanes > 1:
            with self.when(whole < count):
                yield Span(self, whole, lanes, self.mask(count - whole, lanes))

    def overlapping_offsets(self, count: Value, lanes: int) -> Iterator[Value]:
        """Byte offsets of whole float32 vectors that cover a row of at least one vector.

        The last may overlap the one before it, so the work must bear being done twice.
        """
        last = (count - lanes) * 4
        for offset in self.range(0, count * 4, lanes * 4):
            yield offset.at_most(last)

    def mask(self, count: Value, lanes: int) -> Value:
        """True in the first `count` lanes."""
        return self.vector(range(lanes), INT32) < count.to(INT32)

    def reduce_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all the lanes, and give the result in each."""
        distance = vector.lanes
        while distance := distance // 2:
            vector = combine(vector, vector.shuffle([i ^ distance for i in range(vector.lanes)]))
        return vector

    def load(
        self,
        address: Value,
        dtype: DType = FLOAT32,
        lanes: int = 1,
        *,
        offset: Index = 0,
        mask: Value | None = None,
        fill: float = 0,
    ) -> Value:
        if dtype == BOOL:
            return self.load(address, _UINT8, lanes, offset=offset, mask=mask, fill=fill).to(BOOL)
        pointer, result = self._pointer(address, offset), llvm_type(dtype, lanes)
        if mask is None:
            return Value(
                self.builder, self.builder.load(pointer, align=1, typ=result), dtype, lanes
            )
        operands = pointer, _INT(1), mask.llvm, self.constant(fill, dtype, lanes).llvm
        name = f"llvm.masked.load.{mangled(dtype, lanes)}.p0"
        return Value(self.builder, call_named(self.builder, name, result, *operands), dtype, lanes)

    def store(
        self, address: Value, value: Value, *, offset: Index = 0, mask: Value | None = None
    ) -> None:
        value = value.to(_UINT8) if value.dtype == BOOL else value
        pointer = self._pointer(address, offset)
        if mask is None:
            self.builder.store(value.llvm, pointer, align=1)
        else:
            name = f"llvm.masked.store.{mangled(value.dtype, value.lanes)}.p0"
            call_named(self.builder, name, ir.VoidType(), value.llvm, pointer, _INT(1), mask.llvm)

    def gather(self, addresses: Sequence[Value], dtype: DType = FLOAT32) -> Value:
        """A vector of the scalars at these addresses."""
        vector = self.load(addresses[0], dtype).splat(len(addresses)).llvm
        for lane, address in enumerate(addresses[1:], 1):
            vector = self.builder.insert_element(vector, self.load(address, dtype).llvm, _INT(lane))
        return Value(self.builder, vector, dtype, len(addresses))

    def copy(self, target: Value, source: Value, size: Value) -> None:
        operands = self._pointer(target), self._pointer(source), size.llvm, ir.IntType(1)(0)
        call_named(self.builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *operands)

    def fill(self, target: Value, byte: Value, size: Value) -> None:
        operands = self._pointer(target), byte.llvm, size.llvm, ir.IntType(1)(0)
        call_named(self.builder, "llvm.memset.p0.i64", ir.VoidType(), *operands)

    def prefetch(
        self, address: Value, offset: Index = 0, to_write: bool = False, level: int = 2
    ) -> None:
        """Ask for a line in that level of the cache. Any address will do: this never faults."""
        operands = self._pointer(address, offset), _INT(int(to_write)), _INT(4 - level), _INT(1)
        call_named(self.builder, "llvm.prefetch.p0", ir.VoidType(), *operands)

    def call(self, address: Value, *arguments: Index | Words) -> Value:
        """Call a routine, a kernel or a C function by its address, and give its result."""
        values = [x.address if isinstance(x, Words) else self._integer(x) for x in arguments]
        signature = ir.FunctionType(llvm_type(INT64), [value.llvm.type for value in values])
        function = self.builder.inttoptr(address.llvm, signature.as_pointer())
        return Value(self.builder, self.builder.call(function, [x.llvm for x in values]), INT64)

    def return_value(self, result: Index) -> None:
        """Leave the function. It must be the last statement of the body, or of a `when`."""
        self.before_return()
        self.builder.ret(self._integer(result).llvm)

    def fail_if(self, condition: Value) -> None:
        """Fail the step, and so the inference, if the condition holds.

        `Program.may_fail` gives the message.
        """
        with self.when(condition):
            self.return_value(1)

    def _integer(self, value: Index) -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def _pointer(self, address: Value, offset: Index = 0) -> Any:
        base = self.builder.inttoptr(address.llvm, _POINTER)
        return self.builder.gep(base, [self._integer(offset).llvm], source_etype=_BYTE)

    def _allocate(self, kind: Any) -> Any:
        with self.builder.goto_entry_block():
            return self.builder.alloca(kind)
