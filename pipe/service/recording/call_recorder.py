"""The recorder of a runtime that times its whole calls, and names the parts outside layers."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from ....errors import one_line
from ...model import NOT_MEASURED, Column, Plan, facts, now_ns
from ...model.inferences import Failure
from .caller import NO_SPAN, current_span, this_thread
from .catalogue import Catalogue
from .recorder import Recorder
from .records import FACTS, START, TIMED, UNTIMED, WAIT, Layout, Resolver
from .ring import BEGUN, NEXT_SEQUENCE, RUNNING, Ring
from .staging import INPUTS, PLANNING, RESUME, StagingBuffer

T = TypeVar("T")

_SAMPLED = RESUME + 1
_PARTS = facts.INPUTS, facts.PLANNING, facts.RESUME
assert tuple(range(FACTS, FACTS + len(_PARTS))) == (INPUTS, PLANNING, RESUME)


class CallRecorder(Recorder):
    """Records calls that began before their plan was known: `begin_call`, then `end_call`.

    `row_groups` has the number of rows in each stage: see `Layout`. With `sampling`, the calls
    whose rows are timed are marked. `sizes` holds the values of the plan's symbols in each call.
    """

    __slots__ = ("_sampling", "_size_words", "_sizes", "_staging", "plan")

    def __init__(
        self,
        ring: Ring,
        catalogue: Catalogue,
        plan: Plan,
        row_groups: Sequence[int],
        sampling: bool,
        sizes: memoryview,
    ) -> None:
        self.plan, self._sampling = plan, sampling
        self._staging: StagingBuffer | None = None
        declared = (*_PARTS, *[facts.SAMPLED] * sampling, *map(facts.size_fact, plan.symbols))
        super().__init__(ring, catalogue, plan, Layout(declared, tuple(row_groups)))
        end = FACTS + len(declared)
        self._sizes, self._size_words = sizes, slice(end - len(sizes), end)

    def __del__(self) -> None:
        super().__del__()
        if self._staging is not None:
            self._staging.close()

    @property
    def start_ns(self) -> int:
        """The start of the latest call."""
        return self._words[START]

    @property
    def ring_counts(self) -> Sequence[int]:
        return self._ring.counts

    def begin_call(self, entry_ns: int, entry_cpu_ns: int, inputs_ns: int, wait_ns: int) -> None:
        """Start the rows of a call that was entered at `entry_ns`, and has spent these times."""
        self._open()
        words, self._cpu_start_ns = self._words, entry_cpu_ns
        words[START], words[WAIT] = entry_ns + wait_ns, wait_ns
        words[INPUTS], words[PLANNING] = inputs_ns, 0
        words[self._size_words] = self._sizes
        self._stamp_words[0] = now_ns()

    def record_untimed(
        self, entry_ns: int, run: Callable[..., T], inputs: object, into: object
    ) -> T:
        """Call `run(inputs, into, timed=False)`, and record it as a call that did not wait.

        It leaves only a tuple, of which the pump makes the record, and it tells no watcher. After
        a driver's work the caches are cold, and `begin_call` and `end_call` would cost far more.
        """
        ring, counts, inputs_ns = self._ring, self._network_counts, now_ns() - entry_ns
        ring.counts[BEGUN] += 1
        counts[RUNNING] += 1
        try:
            results = run(inputs, into, False)
        except BaseException as error:
            ring.counts[BEGUN] -= 1
            counts[RUNNING] -= 1
            self.begin_call(entry_ns, NOT_MEASURED, inputs_ns, 0)
            self.end_call(False, NOT_MEASURED, None, Failure(type(error).__name__, one_line(error)))
            raise
        counts[RUNNING] -= 1
        span = current_span() if "opentelemetry.trace" in sys.modules else NO_SPAN
        counts[NEXT_SEQUENCE] = (sequence := counts[NEXT_SEQUENCE]) + 1
        if ring.admit(self._cost):
            records, sizes = self._records, self._sizes.tobytes()
            call = sequence, this_thread.id, entry_ns, now_ns(), inputs_ns, span, sizes
            records.untimed.append(call)
            ring.filled[records] = None
        return results

    def take_over(self, other: "CallRecorder") -> None:
        """Go on with a call that `other` began, before it was known which rows the call has."""
        self._words[:RESUME], self._cpu_start_ns = other._words[:RESUME], other._cpu_start_ns
        self._words[self._size_words] = self._sizes
        self._running_in, other._running_in = other._running_in, None

    def extend_plan(self, plan: Plan) -> bool:
        """Record the running call, and later ones, under a plan that has more rows.

        The stamps no longer fit those, so the rows' times must come from `end_call`'s `resolve`.
        Returns whether the plan is new to this recorder.
        """
        if is_new := plan is not self._records.plan:
            layout = replace(self._records.layout, row_groups=(len(plan.workloads),))
            self._use(plan, layout, self._head)
            self._has_stamps = False
        return is_new

    def end_call(
        self,
        timed: bool,
        resume_ns: int,
        resolve: Resolver | None = None,
        error_type: str | None = None,
    ) -> None:
        """End the call now. `resolve` gives its rows, if a device timed them."""
        self._words[RESUME] = resume_ns
        if self._sampling:
            self._words[_SAMPLED] = timed
        if error_type is not None:
            self._close(self._ring.outcome_of(error_type))
        else:
            self._close(TIMED if timed and resolve is None else UNTIMED, resolve)

    def staging_buffer(self, ticks_to_ns: Callable[[Column], Column]) -> StagingBuffer:
        """Where native code records calls of this plan, with no Python on the way."""
        if self._staging is None:
            kept = self._blank_facts[FACTS - WAIT :]
            self._staging = StagingBuffer(
                self._ring, self._records, kept, self._size_words, ticks_to_ns
            )
        return self._staging
