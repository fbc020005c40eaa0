"""The native loop that runs a stage's steps and times them."""

import numpy as np

from ..native_entry import IN_NS, IN_TICKS, UNTIMED
from . import plan_table
from .jit import INT64, Code, Int, Value, Words, routine
from .jit.system import Atomic, clock_ns, cycles
from .workers import IN_USE, Pool

_FLOAT64 = np.dtype(np.float64)


@routine
def executor(
    k: Code, plan: Words, arrays: Words, timing: Int, *, counts_cycles: bool, data_offset: int
) -> None:
    """Run every step, and give -1 or the index of the one that failed.

    It is the function of a `NativeEntry`. An ndarray has its address at `data_offset`: reading it
    here is ten times cheaper than asking for it in Python.
    """
    for index in k.range(0, plan[plan_table.PATCH_COUNT]):
        patch = Words(k, plan[plan_table.PATCHES]).after(index * plan_table.PATCH_WORDS)
        data = k.load(arrays[patch[plan_table.SLOT]], INT64, offset=data_offset)
        k.store(patch[plan_table.TARGET], data + patch[plan_table.OFFSET])
    timer, failed_step = _RowTimer(k, plan, timing, counts_cycles), k.variable(-1)
    index_of_step, count = k.variable(0), plan[plan_table.STEP_COUNT]
    for _ in k.repeat(lambda: (index_of_step.value < count) & (failed_step.value < 0)):
        step = Words(k, plan[plan_table.STEPS]).after(index_of_step.value * plan_table.STEP_WORDS)
        for has_failed in k.branches(_run_step(k, plan, step).differs(0)):
            if has_failed:
                failed_step.value = index_of_step.value
            else:
                timer.charge(step[plan_table.ROW])
        index_of_step.value += 1
    timer.finish()
    k.return_value(failed_step.value)


def _run_step(k: Code, plan: Words, step: Words) -> Value:
    """Give 0 for success. A caller that finds the pool taken by another works alone."""
    pool, has_pool = Pool(k, plan[plan_table.POOL]), k.variable(0)
    failed = k.variable(Atomic(k, plan.after(plan_table.INTERRUPTED).address).load())
    with k.when(failed.value.equals(0) & step[plan_table.KERNEL].differs(0)):
        with k.when(step[plan_table.CHUNKS] > 1):
            has_pool.value = pool[IN_USE].compare_and_swap(0, 1).to(INT64)
        for in_parallel in k.branches(has_pool.value > 0):
            if in_parallel:
                failed.value = pool.run_in_parallel(plan, step)
                pool[IN_USE].store(0)
            else:
                whole = (
                    step[plan_table.ARGUMENTS],
                    0,
                    step[plan_table.TASKS],
                    plan[plan_table.SCRATCH],
                )
                failed.value = k.call(step[plan_table.KERNEL], *whole)
    return failed.value


class _RowTimer:
    """Emits the timing of a run. Each row's stamp sums the ticks of its steps."""

    def __init__(self, k: Code, plan: Words, timing: Value, counts_cycles: bool) -> None:
        self._k, self._timing, self._counts_cycles = k, timing, counts_cycles
        self._plan, self._stamps = plan, Words(k, plan[plan_table.STAMPS])
        self._start_ns, self._start, self._last, self._rows_done = map(k.variable, [0] * 4)
        with k.when(timing.differs(UNTIMED)):
            for row in k.range(0, plan[plan_table.ROW_COUNT]):
                self._stamps[row] = k.constant(0)
            if counts_cycles:
                with k.when(timing.equals(IN_NS)):
                    self._start_ns.value = clock_ns(k)
            self._start.value = self._last.value = self._ticks()
            with k.when(timing.equals(IN_TICKS)):
                self._stamps[-1] = self._start.value

    def charge(self, row: Value) -> None:
        """Add the time since the last charge to a row, unless that is -1."""
        with self._k.when(self._timing.differs(UNTIMED) & (row >= 0)):
            now = self._ticks().at_least(self._last.value)
            self._stamps[row] += now - self._last.value
            self._last.value, self._rows_done.value = now, row + 1

    def finish(self) -> None:
        """If end times are wanted, turn the rows' ticks into those, laying the rows end to end."""
        k, start = self._k, self._start.value
        with k.when(self._timing.equals(IN_NS)):
            start_ns, ns_per_tick = start, k.constant(1, _FLOAT64)
            if self._counts_cycles:  # scaled between two readings, so nothing needs calibrating
                start_ns = self._start_ns.value
                elapsed = (cycles(k).at_least(self._last.value) - start).at_least(1)
                ns_per_tick = (clock_ns(k) - start_ns).to(_FLOAT64) / elapsed.to(_FLOAT64)
            self._plan[plan_table.START_NS], ticks = start_ns, k.variable(0)
            for row in k.range(0, self._rows_done.value):
                ticks.value += self._stamps[row]
                self._stamps[row] = start_ns + (ticks.value.to(_FLOAT64) * ns_per_tick).to(INT64)

    def _ticks(self) -> Value:
        return cycles(self._k) if self._counts_cycles else clock_ns(self._k)
