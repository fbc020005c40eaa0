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
from .isa import InstructionSet
from .value import FLOAT32, INT64, Value, llvm_type

Int = Value
"""An int64: a count, a stride in bytes or an address."""
Float = Annotated[Value, "float32"]


class Kernel:
    """The source of a family of native functions."""

    def __init__(self, body: Callable[..., None], is_routine: bool) -> None:
        self.body, self.is_routine = body, is_routine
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
        self.body(k, *typed, **variant)
        if not k.builder.block.is_terminated:
            k.builder.ret(word(0))
        return str(function.module)


def kernel(body: Callable[..., None]) -> Kernel:
    """Declare a kernel: a function that a step runs over a range of its tasks."""
    return Kernel(body, is_routine=False)


def routine(body: Callable[..., None]) -> Kernel:
    """Declare a routine: a function that kernels call, so that it is compiled only once."""
    return Kernel(body, is_routine=True)
