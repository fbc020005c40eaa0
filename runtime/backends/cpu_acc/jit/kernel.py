"""Turns a Python function into a native one, and fixes how it is called.

    @kernel
    def scale(k: Code, x: Int, size: Int, factor: Float, *, negate: bool) -> None: ...

The parameters after `k` are given when the code runs. Those after `*` choose a variant, which is
compiled by itself. A kernel is `int64 f(arguments, first_task, end_task, scratch)`: it finds its
parameters in a table of int64, and gives 0 unless it fails. A routine takes them as C does.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from llvmlite import ir

from .code import Code, Words
from .isa import InstructionSet, host_has
from .value import FLOAT32, INT32, INT64, Value, call_named, llvm_type

Int = Value
"""An int64: a count, a stride in bytes or an address."""
Float = Annotated[Value, "float32"]

_FLUSH_BITS = 0x8040
"""The bits of x86's MXCSR that make subnormal results and operands zero."""


class Kernel:
    """The source of a family of native functions."""

    def __init__(self, body: Callable[..., None], is_routine: bool, flushes: bool = False) -> None:
        self.body, self.is_routine, self._flushes = body, is_routine, flushes
        _, *parameters = inspect.signature(body).parameters.values()
        self.parameters = {p.name: p.annotation for p in parameters if p.kind != p.KEYWORD_ONLY}
        self.variant_names = tuple(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)

    def emit(self, symbol: str, isa: InstructionSet, variant: Mapping[str, Any]) -> str:
        """One variant, as the text of an LLVM module."""
        word, kinds = llvm_type(INT64), self.parameters.values()
        types = [llvm_type(FLOAT32) if kind is Float else word for kind in kinds]
        signature = ir.FunctionType(word, types if self.is_routine else [word] * 4)
        function = ir.Function(ir.Module(), signature, symbol)
        function.attributes.add("nounwind")
        k = Code(function, isa)
        given = [Value(k.builder, x, INT64 if x.type == word else FLOAT32) for x in function.args]
        if not self.is_routine:
            table, k.first, k.end, k.scratch = given
            words = Words(k, table)
            given = [words.real(i) if kind is Float else words[i] for i, kind in enumerate(kinds)]
        typed = (Words(k, x) if kind is Words else x for x, kind in zip(given, kinds, strict=True))
        if self._flushes and host_has("sse2"):
            _flush_subnormals(k)
        self.body(k, *typed, **variant)
        if not k.builder.block.is_terminated:
            k.return_value(0)
        return str(function.module)


def _flush_subnormals(k: Code) -> None:
    """Treat subnormals as zero on x86, until the function returns."""
    saved, changed = k.stack(4), k.stack(4)

    def emit(name: str, address: Value) -> None:
        pointer = k.builder.inttoptr(address.llvm, ir.PointerType())
        call_named(k.builder, f"llvm.x86.sse.{name}", ir.VoidType(), pointer)

    emit("stmxcsr", saved)
    k.store(changed, k.load(saved, INT32) | _FLUSH_BITS)
    emit("ldmxcsr", changed)
    k.before_return = lambda: emit("ldmxcsr", saved)


def kernel(body: Callable[..., None]) -> Kernel:
    """Declare a kernel: a function that a step runs over a range of its tasks."""
    return Kernel(body, is_routine=False)


def flushing_kernel(body: Callable[..., None]) -> Kernel:
    """Declare a kernel of many multiplications, to which subnormals are zero.

    An Intel processor takes over a hundred cycles to multiply a subnormal.
    """
    return Kernel(body, is_routine=False, flushes=True)


def routine(body: Callable[..., None]) -> Kernel:
    """Declare a routine: a function that kernels call, so that it is compiled only once."""
    return Kernel(body, is_routine=True)
