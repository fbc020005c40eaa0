"""Makes the built-in function of one plan on one handle, by filling in the native code's table."""

import ctypes
import functools
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Self, cast

import numpy as np

from ....pipe.model import Column
from ....pipe.service.recording.call_recorder import CallRecorder
from ....pipe.service.recording.caller import current_span, uses_tracing
from ....pipe.service.recording.recorder import CPU_TIME_EVERY_NS
from ...backends.cpu_acc.jit import host_instruction_set
from ...backends.cpu_acc.jit.compiler import address_of
from ...backends.cpu_acc.processors import has_steady_cycle_counter
from ...backends.cpu_acc.stage import SymbolicStage
from ...backends.native_entry import NativeEntry
from ...backends.resizable import Resizable
from ...graph import Tensor
from ...planning.plan import ExecutionPlan
from ..bound_sizes import BoundSizes
from ..executor import Executor
from ..shared_state import SharedState
from ..signature import C_ALIGNED_FLAGS
from . import native
from .clock import cycle_clock
from .tail import has_tail, tail_actions

_ONE_ARGUMENT = 8
"""METH_O."""
_NEW_FROM_DESCR = 94
"""Its place in numpy's table of functions, which the ABI fixes."""
_TYPICAL_CYCLES_PER_NS = 2.5


class RepeatedCall:
    """`function(feed)` gives the outputs of a call that the plan admits, or else None."""

    def __init__(
        self,
        network: SharedState,
        executor: Executor,
        entry: NativeEntry,
        recorder: CallRecorder,
        sizes: BoundSizes,
        locks: tuple[threading.Lock, threading.Lock],
    ) -> None:
        turn, queue = locks
        cycles, stamps = entry.counts_cycles, recorder.stamps
        staging = recorder.staging_buffer(cycle_clock() if cycles else _unchanged)
        long_call_ticks = CPU_TIME_EVERY_NS * (_TYPICAL_CYCLES_PER_NS if cycles else 1)
        self._table = table = np.zeros(native.FUNCTIONS + len(native.C_FUNCTIONS), np.int64)
        kept: list[object] = [table, executor, recorder, sizes, network.profiler._switches]
        inputs, outputs = _describe_tensors(network, executor.plan, sizes, kept)
        self._inputs, self._settings = inputs, network.plans.choices.settings
        self._expected: dict[int, bytes] = {}
        kept.append(self._expected)
        tail = []
        if len(executor.plan.stages) > 1:
            runner, names = cast(Resizable, executor.last_runner), network.signature.output_names
            tail = tail_actions(executor.plan, names, runner, sizes.registers)
        kept += tail, (actions := array("q", map(id, tail)))
        objects = {
            native.EXCEPTION: Exception,
            native.NONE: None,
            native.FALSE: False,
            native.DICT: dict,
            native.NDARRAY: np.ndarray,
            native.MODULES: sys.modules,
            native.QUEUE_LOCKED: queue.locked,
            native.ACQUIRE: turn.acquire,
            native.RELEASE: turn.release,
            native.SPILL: staging.spill,
        }
        words = {
            native.TAIL: _address(actions),
            native.TAIL_COUNT: len(actions),
            native.RUN: entry.function,
            native.STATE: entry.state,
            native.INPUTS: _address(inputs),
            native.INPUT_COUNT: len(inputs) // native.TENSOR_WORDS,
            native.OUTPUTS: _address(outputs),
            native.OUTPUT_COUNT: len(outputs) // native.TENSOR_WORDS,
            native.SWITCHES: _address(network.profiler._switches),
            native.RING_COUNTS: _address(staging.ring.counts),
            native.NETWORK_COUNTS: _address(staging.records.network_counts),
            native.STAMPS: stamps.ctypes.data,
            native.STAMP_COUNT: len(stamps),
            native.HEAD_WORDS: staging.records.layout.head_words,
            native.STAGING: np.frombuffer(staging.memory, np.uint8).ctypes.data,
            native.CAPACITY: staging.capacity,
            native.CPU_EVERY: int(long_call_ticks * native.BRIEF_CALLS_SPACING),
            native.THREAD_KEY: -1,
            native.FACT_VALUES: np.frombuffer(sizes.described, np.int64).ctypes.data,
            native.FACT_COUNT: len(sizes.described),
            native.FIRST_FACT: staging.first_size,
        } | {slot: id(value) for slot, value in objects.items()}
        if sizes.sizes is not None:
            calls = *sizes.sizes.native_call(), _address(sizes.registers), *entry.resize
            table[native.EVALUATE : native.IS_READY + 1] = *calls, _address(sizes.is_ready)
        table[list(words)] = list(words.values())
        table[native.FUNCTIONS :] = _c_functions()
        bound = (*kept, inputs, outputs, objects)  # a running call holds this, and so all of it
        self.function: Callable[[Any], list[Any] | None] = _new_built_in(
            ctypes.addressof(_definition(cycles)), bound, None
        )

    @classmethod
    def of(
        cls,
        network: SharedState,
        executor: Executor,
        recorder: CallRecorder,
        sizes: BoundSizes,
        locks: tuple[threading.Lock, threading.Lock],
    ) -> Self | None:
        """None if the plan needs Python: for several stages, a hook, or an input's conversion."""
        signature, plan = network.signature, executor.plan
        if len(plan.stages) > 1 and not has_tail(plan, signature.output_names):
            return None
        if (
            (entry := executor.native_entry()) is None
            or network.after_enqueue
            or len(set(signature.output_names)) < len(signature.outputs)
            or len(signature.inputs) + len(plan.stages[0].gives) > native.MAX_ARRAYS
            or any(info.dtype is None for info in signature.inputs)
        ):
            return None
        return cls(network, executor, entry, recorder, sizes, locks)

    def expect_settings(self, values: Sequence[Any]) -> None:
        """Decline from now on unless the inputs that decide branches are as in these inputs."""
        for position in self._settings:
            if (given := values[position].tobytes()) != self._expected.get(position):
                first = position * native.TENSOR_WORDS + native.SETTING
                place = id(given) + native.BYTES_DATA
                self._inputs[first : first + 2] = array("q", [place, len(given)])
                self._expected[position] = given

    def notice_imports(self) -> None:
        """Take in whether the application traces. The function declines after any import."""
        self._table[native.MODULE_COUNT] = len(sys.modules)
        self._table[native.CURRENT_SPAN] = id(current_span) if uses_tracing() else 0


def load_native_code() -> None:
    """Load or compile the function now, so that no inference has to."""
    _definition(has_steady_cycle_counter())
    if has_steady_cycle_counter():
        cycle_clock()


def _describe_tensors(
    network: SharedState, plan: ExecutionPlan, sizes: BoundSizes, kept: list[object]
) -> tuple["array[int]", "array[int]"]:
    """The entries of the inputs and of the outputs. What they point at is added to `kept`."""
    stage, signature = plan.stages[0], network.signature
    names = [info.name for info in signature.inputs]
    read = set(stage.segment.inputs)
    order = (*stage.segment.inputs, *stage.segment.outputs, *(x for x in names if x not in read))
    places = {name: place for place, name in enumerate(order)}

    def entries(keys: Sequence[int], tensors: Sequence[str], firsts: Sequence[int]) -> "array[int]":
        words = array("q")
        for index, (key, name) in enumerate(zip(keys, tensors, strict=True)):
            tensor: Tensor = plan.tensors[name]
            shape = sizes.registers if plan.sizes else array("q", tensor.dims)
            kept.extend((shape, tensor.dtype))
            address = _address(shape) + (8 * firsts[index] if plan.sizes else 0)
            words.extend((key, places[name], id(tensor.dtype), len(tensor.dims), address, 0, 0))
        return words

    kept.append(names)
    outputs, ranks = signature.output_names, [len(plan.tensors[name].dims) for name in names]
    blocks = plan.output_registers
    if len(plan.stages) > 1:  # the tail makes the network's outputs from the stage's
        outputs = stage.segment.outputs
        if isinstance(stage.stage, SymbolicStage):
            blocks = tuple(block for block, _ in stage.stage.output_registers)
    return (
        entries([id(name) for name in names], names, list(accumulate(ranks, initial=0))),
        entries(range(len(outputs)), outputs, [x.start for x in blocks if x]),
    )


def _address(words: "array[int]") -> int:
    return words.buffer_info()[0]


def _unchanged(times_ns: Column) -> Column:
    return times_ns


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_built_in = _python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


class _MethodDefinition(ctypes.Structure):
    """PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _definition(counts_cycles: bool) -> _MethodDefinition:
    variant = {"counts_cycles": counts_cycles, "flags": C_ALIGNED_FLAGS, "python": sys.version}
    address = address_of(native.repeated_call, host_instruction_set(), variant)
    definition = _MethodDefinition(b"repeated_call", address, _ONE_ARGUMENT, None)
    # A built-in reads its definition as it is freed, which may be after this module is.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return definition


@functools.cache
def _c_functions() -> list[int]:
    """The addresses of `native.C_FUNCTIONS`, the last of which is numpy's."""
    pointer_of = _python_function(
        "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    )
    capsule = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
    numpy_api = ctypes.cast(pointer_of(capsule, None), ctypes.POINTER(ctypes.c_int64))
    found = (ctypes.pythonapi[name] for name in native.C_FUNCTIONS[:-1])
    return [
        *(ctypes.cast(x, ctypes.c_void_p).value or 0 for x in found),
        numpy_api[_NEW_FROM_DESCR],
    ]
