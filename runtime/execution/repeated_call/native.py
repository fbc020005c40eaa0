"""The native function behind a repeated call, written against the C APIs of Python and numpy.

It is a built-in of one argument, the feed. It gives the list of outputs, or None to decline. It
lets other threads run only during the layers, so all that it changes, it changes in one step.
"""

import time
from collections.abc import Iterator

import numpy as np

from ....pipe.model import NOT_MEASURED
from ....pipe.service.recording import records, ring, staging
from ...backends.cpu_acc.jit import (
    INT32,
    INT64,
    Code,
    Int,
    Value,
    Variable,
    Words,
    routine,
    where,
)
from ...backends.cpu_acc.jit.system import clock_ns, cycles
from ...backends.native_entry import IN_TICKS
from ...profiler_switches import CAPTURING, DEBUGGING, RECORDING

C_FUNCTIONS = (
    "PyDict_GetItem", "PyDict_Size", "PyErr_Clear", "PyEval_RestoreThread", "PyEval_SaveThread",
    "PyList_New", "PyList_SetItem", "PyObject_CallNoArgs", "PyObject_CallOneArg",
    "PyThreadState_GetID", "PyThread_get_thread_native_id", "Py_DecRef", "Py_IncRef",
    "PyErr_ExceptionMatches", "PyErr_Fetch", "PyErr_Restore",
    "PyArray_NewFromDescr",
)  # fmt: skip

(
    NONE, FALSE, DICT, NDARRAY, MODULES, RUN, STATE, INPUTS, INPUT_COUNT, OUTPUTS, OUTPUT_COUNT,
    QUEUE_LOCKED, ACQUIRE, RELEASE, SWITCHES, RING_COUNTS, NETWORK_COUNTS, STAMPS, STAMP_COUNT,
    HEAD_WORDS, STAGING, CAPACITY, SPILL, MODULE_COUNT, CURRENT_SPAN, CPU_EVERY, CPU_DUE_IN,
    THREAD_KEY, THREAD_ID, FACT_VALUES, FACT_COUNT, FIRST_FACT, TAIL, TAIL_COUNT, EXCEPTION,
    EVALUATE, INSTRUCTIONS, INSTRUCTION_COUNT, REGISTERS, RESIZE, RESIZE_STATE, IS_READY, FUNCTIONS,
) = range(43)  # fmt: skip
"""The words of a call's table, which ends with C_FUNCTIONS. An object is given by its address.
Those from EVALUATE to IS_READY are 0 unless the plan is over symbols: see `BoundSizes`."""

KEY, PLACE, DTYPE, RANK, SIZES, SETTING, SETTING_BYTES, TENSOR_WORDS = range(8)
"""An entry of INPUTS or OUTPUTS. KEY is an input's name, or an output's place in the result.
PLACE is its index among the call's arrays: the stage's inputs, its outputs, then unused inputs.
An input that decides a branch must have the bytes at SETTING, for which the plan was chosen."""

BRIEF_CALLS_SPACING = 8
"""A call reads its thread's processor time if the one before took 1 / this of CPU_EVERY, or else
once all since the last reading took CPU_EVERY. With cold caches a reading costs 10 us."""

MAX_ARRAYS = 256
"""Inputs and outputs together. A network with more takes the ordinary way."""

_BYTE = np.dtype(np.uint8)
_HEADER = object.__basicsize__
_TYPE = _HEADER - 8
_DATA, _RANK, _SIZES, _STRIDES, _BASE, _DTYPE, _FLAGS = range(_HEADER, _HEADER + 56, 8)
_TUPLE_ITEMS, BYTES_DATA = tuple.__basicsize__, bytes.__basicsize__ - 1
_INTERRUPTED = 1 << 62
"""In place of a failed row: the tail raised what is no error."""
_MOST_PREFETCHED = 2048
_SPAN_WORDS = records.WAIT - records.TRACE_FLAGS


@routine
def read_cycles(k: Code) -> None:
    """Give the processor's cycle counter."""
    k.return_value(cycles(k))


@routine
def repeated_call(
    k: Code, bound: Int, feed: Int, *, counts_cycles: bool, flags: int, python: str
) -> None:
    """Run and record one inference. `bound` is a tuple whose first item is the table.

    An input must have numpy's `flags`. `python` keeps each interpreter's code apart on disk.
    """
    table = Words(k, _word(k, _word(k, bound, _TUPLE_ITEMS), _DATA))
    call = _Call(k, table, counts_cycles)
    call.check_switches()
    call.take_inputs(feed, flags)
    call.take_turn()
    call.take_sizes()
    call.make_outputs()
    call.run()
    call.finish()


class _Call:
    """Writes the function's steps, in the order of its methods."""

    def __init__(self, k: Code, table: Words, counts_cycles: bool) -> None:
        self.k, self.table, self._counts_cycles = k, table, counts_cycles
        self.switches = Words(k, table[SWITCHES])
        self.recording = self.switches[RECORDING] > 0
        self.start = self._ticks_if_recording()
        self.ring_counts = Words(k, table[RING_COUNTS])
        self.network_counts = Words(k, table[NETWORK_COUNTS])
        self.staging = Words(k, table[STAGING])
        self.span = Words(k, k.stack(8 * _SPAN_WORDS))
        self.arrays = Words(k, k.stack(8 * MAX_ARRAYS))
        self.results = k.variable(0)
        self.record_bytes = (table[HEAD_WORDS] + table[STAMP_COUNT]) * 8

    def check_switches(self) -> None:
        """Decline while anything needs Python around the inference, and note the caller's span."""
        k, table = self.k, self.table
        for word in range(_SPAN_WORDS):
            self.span[word] = k.constant(0)
        with k.when(self.recording):
            thread_key = FUNCTIONS + C_FUNCTIONS.index("PyThreadState_GetID")
            for slot in (MODULES, NETWORK_COUNTS, STAGING, thread_key):
                k.prefetch(table[slot])
            self._prefetch(table[STAMPS], table[STAMP_COUNT] * 8)
            # An import may have brought OpenTelemetry's tracing.
            modules = self._c("PyDict_Size", table[MODULES])
            with k.when(modules.differs(table[MODULE_COUNT])):
                self._decline()
            with k.when(table[CURRENT_SPAN].differs(0)):
                packed = self._c("PyObject_CallNoArgs", table[CURRENT_SPAN])
                with k.when(packed.equals(0)):  # Ctrl-C
                    k.return_value(0)
                for word in range(_SPAN_WORDS):
                    self.span[word] = _word(k, packed, BYTES_DATA + 8 * word)
                self._c("Py_DecRef", packed)
        needs = self.switches[CAPTURING] | self.switches[DEBUGGING] | self.ring_counts[ring.WATCHED]
        with k.when(needs.differs(0)):
            self._decline()

    def take_inputs(self, feed: Value, needed_flags: int) -> None:
        """Decline unless the feed has arrays of the planned kinds, and hold a reference to each."""
        k, table = self.k, self.table
        with k.when(_word(k, feed, _TYPE).differs(table[DICT])):
            self._decline()
        with k.when(self._c("PyDict_Size", feed).differs(table[INPUT_COUNT])):
            self._decline()
        for entry in self._entries(INPUTS, INPUT_COUNT):
            array = self._c("PyDict_GetItem", feed, entry[KEY])
            with k.when(array.equals(0)):
                self._decline()
            with k.when(_word(k, array, _TYPE).differs(table[NDARRAY])):
                self._decline()
            rank, flags = (k.load(array, INT32, offset=at).to(INT64) for at in (_RANK, _FLAGS))
            unfit = _word(k, array, _DTYPE).differs(entry[DTYPE]) | rank.differs(entry[RANK])
            with k.when(unfit | (flags & needed_flags).differs(needed_flags)):
                self._decline()
            self._check_setting(entry, array)
            self.arrays[entry[PLACE]] = array
        for entry in self._entries(INPUTS, INPUT_COUNT):
            self._c("Py_IncRef", self.arrays[entry[PLACE]])

    def take_turn(self) -> None:
        """Lock the handle. A caller that would have to wait goes the ordinary, fair way."""
        k, table = self.k, self.table
        with k.when(self._is_true(self._c("PyObject_CallNoArgs", table[QUEUE_LOCKED]))):
            self._give_up()
        acquired = self._c("PyObject_CallOneArg", table[ACQUIRE], table[FALSE])
        with k.when(~self._is_true(acquired)):
            self._give_up()
        with k.when(self.recording):
            with k.when(self._is_full()):  # the last caller has yet to spill
                self._give_up_turn()
            self._prefetch(self.staging.address + self.staging[staging.USED], self.record_bytes)

    def take_sizes(self) -> None:
        """Resize the working memory if the shapes are new. Decline if that cannot be done here."""
        k, table, is_new = self.k, self.table, self.k.variable(0)
        is_ready = Words(k, table[IS_READY])
        with k.when(is_ready.address.differs(0)):
            is_new.value = 1 - is_ready[0]
        for size, kept in self._sizes():
            is_new.value |= size ^ kept[0]
        with k.when(is_new.value.differs(0)):
            with k.when(table[RESIZE].equals(0)):
                self._give_up_turn()
            is_ready[0] = k.constant(0)
            for size, kept in self._sizes():
                kept[0] = size
            tape = table[INSTRUCTIONS], table[INSTRUCTION_COUNT], table[REGISTERS]
            for function, *arguments in (
                (table[EVALUATE], *tape),
                (table[RESIZE], table[RESIZE_STATE]),
            ):
                with k.when(k.call(function, *arguments).differs(0)):
                    self._give_up_turn()
            is_ready[0] = k.constant(1)

    def make_outputs(self) -> None:
        """Allocate the list of results. If memory is short, the ordinary way says so."""
        k, table = self.k, self.table
        self.results.value = self._c("PyList_New", table[OUTPUT_COUNT])
        with k.when(self.results.value.equals(0)):
            self._give_up_turn()
        for entry in self._entries(OUTPUTS, OUTPUT_COUNT):
            self._c("Py_IncRef", entry[DTYPE])  # numpy takes this reference over
            shape = entry[DTYPE], entry[RANK], entry[SIZES]
            array = self._c("PyArray_NewFromDescr", table[NDARRAY], *shape, 0, 0, 0, 0)
            with k.when(array.equals(0)):
                self._give_up_turn()
            self._c("PyList_SetItem", self.results.value, entry[KEY], array)
            self.arrays[entry[PLACE]] = array

    def run(self) -> None:
        """Run the layers without the GIL, and record the call."""
        k, table = self.k, self.table
        _add(self.ring_counts, ring.BEGUN, 1)
        cpu_ns = k.variable(NOT_MEASURED)
        with k.when(self.recording):
            _add(self.network_counts, ring.RUNNING, 1)
            with k.when(table[CPU_DUE_IN] <= 0):
                cpu_ns.value = clock_ns(self.k, time.CLOCK_THREAD_CPUTIME_ID)
        thread = self._c("PyEval_SaveThread")
        timing = where(self.recording, k.constant(IN_TICKS), 0)
        failed_row = k.variable(k.call(table[RUN], table[STATE], self.arrays.address, timing))
        self._c("PyEval_RestoreThread", thread)
        resumed = k.variable(self._ticks_if_recording())
        end = k.variable(resumed.value)
        with k.when((failed_row.value < 0) & (table[TAIL_COUNT] > 0)):
            self._run_tail(failed_row, resumed, end)
        with k.when(self.recording):
            _add(self.network_counts, ring.RUNNING, -1)
        with k.when(failed_row.value >= 0):  # the ordinary way runs it again, for the error
            _add(self.ring_counts, ring.BEGUN, -1)
            with k.when(failed_row.value.equals(_INTERRUPTED)):
                self._pass_on_exception()
            self._give_up_turn()
        for recording in k.branches(self.recording):
            if recording:
                self._record(thread, resumed.value, end, cpu_ns)
            else:
                _add(self.ring_counts, ring.UNRECORDED, 1)

    def finish(self) -> None:
        k = self.k
        self._release_turn()
        self._release_inputs()
        with k.when(self.recording), k.when(self._is_full()):
            none = self._c("PyObject_CallNoArgs", self.table[SPILL])
            self._c("Py_DecRef", none)
            with k.when(none.equals(0)):  # Ctrl-C
                self._c("Py_DecRef", self.results.value)
                k.return_value(0)
        k.return_value(self.results.value)

    def _run_tail(self, failed_row: Variable, resumed: Variable, end: Variable) -> None:
        """Call and stamp each action of the tail. `resumed` stays as far past the last stamp."""
        k, table = self.k, self.table
        stamps, first = Words(k, table[STAMPS]), table[STAMP_COUNT] - table[TAIL_COUNT]
        end.value = k.constant(0)
        for index in k.range(0, first):
            end.value += stamps[index]
        waited = resumed.value - end.value
        for index in k.range(0, table[TAIL_COUNT]):
            with k.when(failed_row.value < 0):
                action = Words(k, table[TAIL])[index]
                none = self._c("PyObject_CallOneArg", action, self.results.value)
                self._c("Py_DecRef", none)
                with k.when(none.equals(0)):
                    is_error = self._c("PyErr_ExceptionMatches", table[EXCEPTION]) & 1
                    failed_row.value = where(is_error.differs(0), k.constant(0), _INTERRUPTED)
                now = self._ticks_if_recording()
                stamps[first + index], end.value = now - end.value, now
        resumed.value = end.value + waited

    def _pass_on_exception(self) -> None:
        """Let go of everything, and leave with the exception that is set, such as Ctrl-C's."""
        parts = Words(self.k, self.k.stack(24))
        self._c("PyErr_Fetch", *(parts.after(index).address for index in range(3)))
        self._release_turn()
        self._c("Py_DecRef", self.results.value)
        self._release_inputs()
        self._c("PyErr_Restore", parts[0], parts[1], parts[2])
        self.k.return_value(0)

    def _record(self, thread: Value, resumed: Value, end: Variable, cpu_ns: Variable) -> None:
        """Append a record in the form that `StagingBuffer` asks for."""
        k, table, used = self.k, self.table, self.staging[staging.USED]
        record = Words(k, self.staging.after(staging.FIRST_RECORD).address + used)
        key = self._c("PyThreadState_GetID", thread)
        with k.when(key.differs(table[THREAD_KEY])):
            table[THREAD_KEY] = key
            table[THREAD_ID] = self._c("PyThread_get_thread_native_id")
        record[records.SEQUENCE] = self.network_counts[ring.NEXT_SEQUENCE]
        _add(self.network_counts, ring.NEXT_SEQUENCE, 1)
        record[records.THREAD] = table[THREAD_ID]
        for word in range(_SPAN_WORDS):
            record[records.TRACE_FLAGS + word] = self.span[word]
        for index in k.range(0, table[FACT_COUNT]):
            record[table[FIRST_FACT] + index] = Words(k, table[FACT_VALUES])[index]
        stamps, copies = Words(k, table[STAMPS]), record.after(table[HEAD_WORDS])
        for index in k.range(0, table[STAMP_COUNT]):
            copies[index] = stamps[index]
        with k.when(cpu_ns.value >= 0):
            cpu_ns.value = clock_ns(self.k, time.CLOCK_THREAD_CPUTIME_ID) - cpu_ns.value
            table[CPU_DUE_IN], end.value = table[CPU_EVERY], self._ticks()
        took = end.value - self.start
        is_long = took * BRIEF_CALLS_SPACING >= table[CPU_EVERY]
        table[CPU_DUE_IN] = where(is_long, k.constant(0), table[CPU_DUE_IN] - took)
        record[records.START], record[records.END] = self.start, end.value
        record[records.CPU], record[staging.RESUME] = cpu_ns.value, resumed
        self.staging[staging.USED] = used + self.record_bytes

    def _check_setting(self, entry: Words, array: Value) -> None:
        """Decline unless an input that decides a branch has the bytes that it had before."""
        k = self.k
        with k.when(entry[SETTING_BYTES].differs(0)):
            given, planned = Words(k, _word(k, array, _SIZES)), Words(k, entry[SIZES])
            for axis in k.range(0, entry[RANK]):
                with k.when(given[axis].differs(planned[axis])):
                    self._decline()
            places = _word(k, array, _DATA), entry[SETTING]
            for offset in k.range(0, entry[SETTING_BYTES]):
                now, before = (k.load(x, _BYTE, offset=offset).to(INT64) for x in places)
                with k.when(now.differs(before)):
                    self._decline()

    def _prefetch(self, address: Value, size: Value) -> None:
        """Have memory fetched while the call does other things, in case the caches are cold."""
        for offset in self.k.range(0, size.at_most(_MOST_PREFETCHED) + 64, 64):
            self.k.prefetch(address, offset)

    def _is_full(self) -> Value:
        return self.staging[staging.USED] >= self.table[CAPACITY]

    def _release_turn(self) -> None:
        self._c("Py_DecRef", self._c("PyObject_CallNoArgs", self.table[RELEASE]))

    def _release_inputs(self) -> None:
        for entry in self._entries(INPUTS, INPUT_COUNT):
            self._c("Py_DecRef", self.arrays[entry[PLACE]])

    def _give_up_turn(self) -> None:
        """Decline after the turn was taken."""
        self._c("PyErr_Clear")
        self._release_turn()
        self._give_up()

    def _sizes(self) -> Iterator[tuple[Value, Words]]:
        """Loop over the inputs' axes: each one's size, and where the plan keeps it."""
        for entry in self._entries(INPUTS, INPUT_COUNT):
            given = Words(self.k, _word(self.k, self.arrays[entry[PLACE]], _SIZES))
            for axis in self.k.range(0, entry[RANK]):
                yield given[axis], Words(self.k, entry[SIZES]).after(axis)

    def _give_up(self) -> None:
        """Decline after the inputs were taken."""
        self._c("PyErr_Clear")
        self._c("Py_DecRef", self.results.value)
        self._release_inputs()
        self._decline()

    def _decline(self) -> None:
        self._c("Py_IncRef", self.table[NONE])
        self.k.return_value(self.table[NONE])

    def _entries(self, first: int, count: int) -> Iterator[Words]:
        entries = Words(self.k, self.table[first])
        for index in self.k.range(0, self.table[count]):
            yield entries.after(index * TENSOR_WORDS)

    def _is_true(self, result: Value) -> Value:
        """Whether a call gave True. Its reference is released."""
        self._c("Py_DecRef", result)
        return result.differs(0) & result.differs(self.table[FALSE])

    def _c(self, name: str, *arguments: Value | int) -> Value:
        return self.k.call(self.table[FUNCTIONS + C_FUNCTIONS.index(name)], *arguments)

    def _ticks_if_recording(self) -> Value:
        ticks = self.k.variable(0)
        with self.k.when(self.recording):
            ticks.value = self._ticks()
        return ticks.value

    def _ticks(self) -> Value:
        return cycles(self.k) if self._counts_cycles else clock_ns(self.k)


def _word(k: Code, address: Value, offset: int) -> Value:
    return k.load(address, INT64, offset=offset)


def _add(words: Words, index: int, amount: Value | int) -> None:
    words[index] = words[index] + amount
