"""The small language in which kernels are written, and its compiler.

A kernel is a Python function that runs once, to write LLVM's intermediate code. Python's own loops
and branches therefore unroll and specialise; `Code.range` and `Code.when` remain.
"""

from .code import Code, Span, Variable, Words
from .isa import EXTENDED_SETS, INSTRUCTION_SETS, InstructionSet, host_instruction_set
from .kernel import Float, Int, Kernel, flushing_kernel, kernel, routine
from .value import BOOL, FLOAT32, INT32, INT64, DType, Value, fma, where

__all__ = [
    "BOOL",
    "EXTENDED_SETS",
    "FLOAT32",
    "INSTRUCTION_SETS",
    "INT32",
    "INT64",
    "Code",
    "DType",
    "Float",
    "InstructionSet",
    "Int",
    "Kernel",
    "Span",
    "Value",
    "Variable",
    "Words",
    "flushing_kernel",
    "fma",
    "host_instruction_set",
    "kernel",
    "routine",
    "where",
]
