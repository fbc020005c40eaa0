"""The native loops: `run` executes a plan's steps and times them, `worker_loop` helps it.

numba's cache notices changes to this file alone, so all that these functions use is here. No
address is ever a global: it would be frozen into the cache, and crash the next process.
"""

import platform
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, event

from ...stopwatch import count_lookup
from .jit.compiler import show_progress

F = TypeVar("F", bound=Callable[..., Any])

# Byte offsets of the fields of a plan.
# A patch is (word's address, slot of the caller's array, offset in it).
STEPS, STEP_COUNT, PATCHES, PATCH_COUNT, STAMPS, ROW_COUNT = range(0, 48, 8)
POOL, SCRATCH, SCRATCH_BYTES, COUNTS_CYCLES, INTERRUPTED = range(48, 88, 8)
# Of a step. One with no kernel only stamps. The time up to its end goes to its row, unless -1.
KERNEL, ARGUMENTS, TASKS, CHUNKS, ROW, STEP_BYTES = range(0, 48, 8)
# Of the thread pool. What different threads write lies on different cache lines.
LINE = 128
THREADS, STOPPING, SLEEPERS, WAKE_FUTEX = range(0, 32, 8)
IN_USE = LINE
JOB_PLAN, JOB_STEP = 2 * LINE, 2 * LINE + 8
UNFINISHED, FAILED = 3 * LINE, 3 * LINE + 8
UNCLAIMED = 4 * LINE  # then a line for each thread: how many of its chunks nobody has begun

SPIN_NS = 200_000
_SPINS_PER_YIELD = 256

_ARM, _X86 = (platform.machine() == name for name in ("aarch64", "x86_64"))
_FUTEX = {"x86_64": 202, "ppc64le": 221}.get(platform.machine(), 98)
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129
_CLOCK = time.CLOCK_MONOTONIC_RAW
_ARRAY_DATA = object.__basicsize__
_UNTIMED, _IN_NS, _IN_TICKS = range(3)  # as in `native_entry`
_WORD, _INT = ir.IntType(64), ir.IntType(32)


def _intrinsic(emit: Callable[..., Any]) -> Callable[..., int]:
    """Make `emit(builder, *words)` callable from numba, with integers in and an integer out."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True)
        words = [context.cast(builder, value, kind, numba.int64) for value, kind in given]
        return emit(builder, *words) or _WORD(0)

    def typed(context: Any, *words: Any) -> Any:
        return numba.int64(numba.types.StarArgTuple.from_types(words)), generate

    return cast(Callable[..., int], numba.extending.intrinsic(typed))


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _word_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _WORD.as_pointer())


@_intrinsic
def _get(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_word_at(builder, address), "seq_cst", 8)


@_intrinsic
def _set(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _word_at(builder, address), "release", 8)


@_intrinsic
def _add(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", _word_at(builder, address), value, "seq_cst")


@_intrinsic
def _compare_and_swap(builder: Any, address: Any, old: Any, new: Any) -> Any:
    outcome = builder.cmpxchg(_word_at(builder, address), old, new, "seq_cst", "seq_cst")
    return builder.zext(builder.extract_value(outcome, 1), _WORD)


@_intrinsic
def _fence(builder: Any) -> None:
    builder.fence("seq_cst")


@_intrinsic
def _call_kernel(builder: Any, address: Any, *words: Any) -> Any:
    signature = ir.FunctionType(_WORD, [_WORD] * len(words))
    return builder.call(builder.inttoptr(address, signature.as_pointer()), words)


@_intrinsic
def _now_ns(builder: Any) -> Any:
    parts = cgutils.alloca_once(builder, _WORD, size=2)
    _call(builder, "clock_gettime", _INT, _INT(_CLOCK), parts)
    seconds, rest = builder.load(parts), builder.load(builder.gep(parts, [_INT(1)]))
    return builder.add(builder.mul(seconds, _WORD(10**9)), rest)


@_intrinsic
def _cycles(builder: Any) -> Any:
    return _call(builder, "llvm.readcyclecounter", _WORD) if _X86 else None


@_intrinsic
def _futex(builder: Any, address: Any, operation: Any, value: Any) -> Any:
    return _call(builder, "syscall", _WORD, _WORD(_FUTEX), address, operation, value, _WORD(0))


@_intrinsic
def _pause(builder: Any) -> None:
    if _ARM:
        _call(builder, "llvm.aarch64.hint", ir.VoidType(), _INT(1))
    elif _X86:
        _call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@_intrinsic
def _yield_core(builder: Any) -> None:
    _call(builder, "sched_yield", _INT)


class _Progress(event.Listener):  # type: ignore[misc]
    """Shows a line of progress while numba compiles."""

    def on_start(self, _: object) -> None:
        show_progress("the executor")

    def on_end(self, _: object) -> None:
        show_progress(None)


def _native_only(function: F) -> F:
    """Compile a function that only other numba functions call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(F, numba.njit(**options)(function))


def _entry_point(function: Callable[..., int]) -> Any:
    """Compile now, as a C function. Python calls it, without the GIL, through its `ctypes`."""
    signature = numba.int64(*(numba.int64,) * function.__code__.co_argcount)
    with event.install_listener("numba:compile", _Progress()):
        try:
            compiled = numba.cfunc(signature, cache=True, error_model="numpy")(function)
        except Exception:  # There is nowhere to keep a cache, or what is kept is damaged.
            compiled = numba.cfunc(signature, error_model="numpy")(function)
    count_lookup("numba", function, hit=compiled.cache_hits > 0)
    return compiled


@_native_only
def _wait(spins: int) -> None:
    """Take one turn of a spin. Some turns offer the core, as the awaited thread may need it."""
    if spins % _SPINS_PER_YIELD:
        _pause()
    else:
        _yield_core()


@_native_only
def _run_chunks(pool: int, thread: int) -> None:
    """Run this thread's chunks, whose data its cache is likeliest to hold, then the others'.

    The job cannot change while a claimed chunk is unfinished, so it is read after the claim.
    """
    threads = _get(pool + THREADS)
    for turn in range(threads):
        owner = (thread + turn) % threads
        unclaimed, finished = pool + UNCLAIMED + owner * LINE, 0
        while _get(unclaimed):
            left = _get(unclaimed)
            if left and _compare_and_swap(unclaimed, left, left - 1):
                plan, step = _get(pool + JOB_PLAN), _get(pool + JOB_STEP)
                tasks, chunks = _get(step + TASKS), _get(step + CHUNKS)
                chunk = (chunks * (owner + 1) + threads - 1) // threads - left
                first, end = tasks * chunk // chunks, tasks * (chunk + 1) // chunks
                scratch = _get(plan + SCRATCH) + thread * _get(plan + SCRATCH_BYTES)
                if _call_kernel(_get(step + KERNEL), _get(step + ARGUMENTS), first, end, scratch):
                    _set(pool + FAILED, 1)
                finished += 1
        if finished:  # counted together, as every thread contends for that word
            _add(pool + UNFINISHED, -finished)


@_native_only
def _run_in_parallel(pool: int, plan: int, step: int) -> int:
    """Deal a step's chunks to the threads and work on them too. Returns 1 if a chunk failed.

    The caller waits only for chunks that were begun, never for a worker to turn up.
    """
    threads, chunks, dealt = _get(pool + THREADS), _get(step + CHUNKS), 0
    _set(pool + JOB_PLAN, plan)
    _set(pool + JOB_STEP, step)
    _set(pool + FAILED, 0)
    _set(pool + UNFINISHED, chunks)
    for owner in range(threads):
        end = (chunks * (owner + 1) + threads - 1) // threads
        _set(pool + UNCLAIMED + owner * LINE, end - dealt)
        dealt = end
    _fence()
    if _get(pool + SLEEPERS):
        _add(pool + WAKE_FUTEX, 1)
        _futex(pool + WAKE_FUTEX, _FUTEX_WAKE, threads)
    _run_chunks(pool, numba.int64(0))
    spins = 0
    while _get(pool + UNFINISHED):
        spins += 1
        _wait(spins)
    return _get(pool + FAILED)


@_native_only
def _ticks_to_end_times(stamps: int, count: int, start_ns: int, ns_per_tick: float) -> None:
    """Turn each row's count of ticks into its end time, laying the rows end to end."""
    ticks = 0
    for stamp in range(stamps, stamps + 8 * count, 8):
        ticks += _get(stamp)
        _set(stamp, start_ns + int(ticks * ns_per_tick))


@_entry_point
def run(plan: int, arrays: int, timing: int) -> int:
    """Run every step, and give -1 or the index of the one that failed.

    It is the function of a `NativeEntry`. Reading the arrays' addresses here, from the fields that
    numpy's ABI fixes, is ten times cheaper than asking for them in Python.
    """
    for i in range(_get(plan + PATCH_COUNT)):
        patch = _get(plan + PATCHES) + 24 * i
        array = _get(arrays + 8 * _get(patch + 8))
        _set(_get(patch), _get(array + _ARRAY_DATA) + _get(patch + 16))
    pool, stamps, scratch = _get(plan + POOL), _get(plan + STAMPS), _get(plan + SCRATCH)
    counts_cycles, timed = _get(plan + COUNTS_CYCLES), timing != _UNTIMED
    for row in range(timed * _get(plan + ROW_COUNT)):
        _set(stamps + 8 * row, 0)
    start_ns = _now_ns() if timing == _IN_NS or (timed and not counts_cycles) else 0
    start = last = _cycles() if timed and counts_cycles else start_ns
    if timing == _IN_TICKS:
        _set(stamps - 8, start)
    finished, outcome = 0, -1
    for i in range(_get(plan + STEP_COUNT)):
        step = _get(plan + STEPS) + i * STEP_BYTES
        kernel, failed = _get(step + KERNEL), 0
        if _get(plan + INTERRUPTED):
            failed = 1
        # A caller that finds the pool taken by another works alone.
        elif _get(step + CHUNKS) > 1 and _compare_and_swap(pool + IN_USE, 0, 1):
            failed = _run_in_parallel(pool, plan, step)
            _set(pool + IN_USE, 0)
        elif kernel:
            failed = _call_kernel(kernel, _get(step + ARGUMENTS), 0, _get(step + TASKS), scratch)
        if failed:
            outcome = i
            break
        row = _get(step + ROW)
        if timed and row >= 0:
            now = max(last, _cycles() if counts_cycles else _now_ns())
            _set(stamps + 8 * row, _get(stamps + 8 * row) + now - last)
            last, finished = now, row + 1
    if timing == _IN_NS:
        # Cycles are scaled between two readings of the clock, so nothing needs calibrating.
        cycles = max(_cycles() - start, last - start, 1)
        ns_per_tick = (_now_ns() - start_ns) / cycles if counts_cycles else 1.0
        _ticks_to_end_times(stamps, finished, start_ns, ns_per_tick)
    return outcome


@_entry_point
def worker_loop(pool: int, thread: int) -> int:
    """Run chunks until stopped. When idle, spin briefly and then sleep on the futex."""
    unclaimed = pool + UNCLAIMED + thread * LINE
    while not _get(pool + STOPPING):
        _run_chunks(pool, thread)
        deadline, spins = _now_ns() + SPIN_NS, 0
        while not _get(unclaimed) and _now_ns() < deadline:
            spins += 1
            _wait(spins)
        if not _get(unclaimed) and _now_ns() >= deadline:
            wakes = _get(pool + WAKE_FUTEX)
            _add(pool + SLEEPERS, 1)
            if not _get(unclaimed) and not _get(pool + STOPPING):
                _futex(pool + WAKE_FUTEX, _FUTEX_WAIT, wakes & 0xFFFFFFFF)
            _add(pool + SLEEPERS, -1)
    return 0


@_entry_point
def stop_workers(pool: int) -> int:
    """Wake every worker and make it return from `worker_loop`."""
    _add(pool + STOPPING, 1)
    _add(pool + WAKE_FUTEX, 1)
    _futex(pool + WAKE_FUTEX, _FUTEX_WAKE, _get(pool + THREADS))
    return 0
