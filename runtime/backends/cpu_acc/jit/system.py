"""Emits what threads need from the processor and the kernel: atomics, waits and clocks."""

import platform
import time

from llvmlite import ir

from .code import Code, Index, Words
from .value import INT32, INT64, Value, call_named, llvm_type

_MACHINE = platform.machine()
_FUTEX = {"x86_64": 202, "ppc64le": 221}.get(_MACHINE, 98)
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129
_WORD, _INT = llvm_type(INT64), llvm_type(INT32)


class Atomic:
    """An int64 in memory that several threads use."""

    def __init__(self, k: Code, address: Value) -> None:
        self._k, self._address = k, address
        self._pointer = k.builder.inttoptr(address.llvm, _WORD.as_pointer())

    def load(self) -> Value:
        return self._value(self._k.builder.load_atomic(self._pointer, "seq_cst", 8))

    def store(self, value: Index) -> None:
        self._k.builder.store_atomic(self._word(value), self._pointer, "release", 8)

    def add(self, amount: Index) -> None:
        self._k.builder.atomic_rmw("add", self._pointer, self._word(amount), "seq_cst")

    def compare_and_swap(self, old: Index, new: Index) -> Value:
        """Store `new` if it holds `old`, and give whether it did."""
        builder = self._k.builder
        pair = builder.cmpxchg(self._pointer, self._word(old), self._word(new), "seq_cst")
        return self._value(builder.extract_value(pair, 0)).equals(old)

    def sleep_if_still(self, value: Value) -> None:
        """Sleep until `wake`, unless its low 32 bits no longer are those of `value`."""
        self._futex(_FUTEX_WAIT, value & 0xFFFFFFFF)

    def wake(self, sleepers: Value) -> None:
        """Change it, and wake up to so many of the threads that sleep on it."""
        self.add(1)
        self._futex(_FUTEX_WAKE, sleepers)

    def _futex(self, operation: int, value: Value) -> None:
        operands: list[Index] = [_FUTEX, self._address, operation, value, 0]
        call_named(self._k.builder, "syscall", _WORD, *map(self._word, operands))

    def _word(self, value: Index) -> object:
        return self._address.like(value).llvm

    def _value(self, llvm: object) -> Value:
        return Value(self._k.builder, llvm, INT64)


def pause(k: Code) -> None:
    """Tell the processor that this is a turn of a spin."""
    if _MACHINE == "aarch64":
        call_named(k.builder, "llvm.aarch64.hint", ir.VoidType(), _INT(1))
    elif _MACHINE == "x86_64":
        call_named(k.builder, "llvm.x86.sse2.pause", ir.VoidType())


def yield_core(k: Code) -> None:
    """Offer the core to another thread."""
    call_named(k.builder, "sched_yield", _INT)


def clock_ns(k: Code, clock: int = time.CLOCK_MONOTONIC_RAW) -> Value:
    """Read a POSIX clock: by default, the one of all the profiler's timestamps."""
    parts = Words(k, k.stack(16))
    call_named(k.builder, "clock_gettime", _INT, _INT(clock), parts.address.llvm)
    return parts[0] * 10**9 + parts[1]


def cycles(k: Code) -> Value:
    """Read the processor's cycle counter."""
    return Value(k.builder, call_named(k.builder, "llvm.readcyclecounter", _WORD), INT64)
