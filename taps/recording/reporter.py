"""The pump's side of a tapped model: it turns the queued calls into plans and columns."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from ...pipe import ProfilingService
from ...pipe.model import NOT_MEASURED, Column, Inferences, Layer, Network, Plan, facts
from ...pipe.model.structure import WHY_NO_LAYERS
from ...pipe.pacing import paced
from ...pipe.service.recording.caller import NO_SPAN
from .calls import (
    DETAIL,
    FIELDS,
    QUICK,
    SIGNATURE,
    SPAN,
    START,
    CallGroup,
    Detail,
    Signature,
    TappedModel,
)
from .plans import PlanBuilder, Totals, row_times
from .quick_clock import QuickClock
from .rows import Row

DEVICE_TIMEOUT_S = 5.0
HIDDEN_NS_A_SAMPLE = 100_000
"""What the calling thread pays outside a sample's own stamps, as it runs code that is cold."""


class Calls:
    """The calls of one turn of the pump, as columns."""

    def __init__(self, values: list[Any], first_sequence: int, clock: QuickClock) -> None:
        count = len(values) // FIELDS
        self.sequence = np.arange(first_sequence, first_sequence + count)
        self.start_ns, self.end_ns, self.thread_id, self.cpu_ns = (
            _column(values[field::FIELDS]) for field in range(START, SPAN)
        )
        if (is_quick := self.cpu_ns == QUICK).any():
            self.cpu_ns[is_quick] = NOT_MEASURED
            for times_ns in self.start_ns, self.end_ns:
                np.copyto(times_ns, clock.convert(times_ns), where=is_quick)
        self.wait_ns = np.full(count, NOT_MEASURED, np.int64)
        self.spans: list[bytes | None] = values[SPAN::FIELDS]
        self.details = _details(values)
        signatures: list[Signature] = values[SIGNATURE::FIELDS]
        distinct = signatures[:1] if _is_constant(signatures) else dict.fromkeys(signatures)
        numbers = {signature: at for at, signature in enumerate(distinct)}
        self.signatures = list(numbers)
        self.kinds = np.zeros(count, np.int64)
        """Which of `signatures` each call has."""
        if len(numbers) > 1:
            self.kinds = np.fromiter(map(numbers.__getitem__, signatures), np.int64, count)
        self.totals: dict[int, Totals] = {}
        """The rows of the sampled calls, by the call's index; likewise `sizes`."""
        self.sizes: dict[int, Mapping[str, int]] = {}
        self.sampled = np.zeros(count, np.int64)

    def signature(self, index: int) -> Signature:
        return self.signatures[int(self.kinds[index])]


class ModelReporter:
    """Reports one model to a service. Only the pump's thread uses it, but for `structure`.

    Each group of calls has a plan with rows. A call that this plan cannot describe, because no
    sample has had such inputs, goes to a second plan that has only the inputs.
    """

    def __init__(self, model: TappedModel, service: ProfilingService) -> None:
        self.model, self._service = model, service
        self.network: Network | None = None
        self.sequence = 0
        self._layers: dict[str, Layer] = {}
        self._builders: dict[tuple[CallGroup, bool], PlanBuilder] = {}
        self._device_end_ns: dict[int, int] = {}

    def structure(self) -> list[Plan]:
        return [builder.plan for builder in list(self._builders.values()) if builder.plan]

    def take(self, flush: bool) -> list[Any]:
        """Remove the queued calls, up to the first on which a device is still working."""
        queue, deadline = self.model.queue, time.monotonic() + flush * DEVICE_TIMEOUT_S
        self.model.poll()
        self.model.queued_samples, self.model.has_woken_pump = 0, False
        values = queue[:]
        for index, detail in _details(values).items():
            if not _is_done(detail, deadline):
                del values[index * FIELDS :]
                break
        del queue[: len(values)]
        return values

    def columns(self, values: list[Any], clock: QuickClock) -> list[Inferences]:
        """The calls as inferences. Any new network or plan is reported."""
        calls = Calls(values, self.sequence, clock)
        for index, detail in paced(calls.details.items()):
            self._resolve(calls, index, detail)
        self._learn_from_samples(calls)
        for signature in paced(calls.signatures):
            if self._builder(signature, True).sizes_for(signature.inputs) is None:
                self._builder(signature, False).observe(signature.inputs, Totals())
        self._rebuild_plans()
        members: dict[PlanBuilder, list[int]] = defaultdict(list)
        for kind, signature in paced(enumerate(calls.signatures)):
            members[self._place(signature)].append(kind)
        return [_inferences(calls, builder, kinds) for builder, kinds in members.items()]

    def _resolve(self, calls: Calls, index: int, detail: Detail) -> None:
        """Read a call's device clock, and its sample."""
        if detail.clock is not None:
            # Work that was queued behind the thread's last call waited for it.
            thread, entry_ns = int(calls.thread_id[index]), int(calls.start_ns[index])
            start_ns = max(entry_ns, self._device_end_ns.get(thread, 0))
            end_ns = start_ns + detail.clock.elapsed_ns()
            self._device_end_ns = {thread: end_ns}
            calls.start_ns[index], calls.end_ns[index] = start_ns, end_ns
            calls.wait_ns[index], calls.cpu_ns[index] = start_ns - entry_ns, NOT_MEASURED
            if detail.sample is None and detail.error_type is None:
                signature = calls.signature(index)
                signature.budget.watch(signature.size_class, end_ns - start_ns, NOT_MEASURED)
        if (sample := detail.sample) is None or detail.error_type is not None:
            return
        began_ns = time.thread_time_ns()
        try:
            totals = Totals(sample.timings(int(calls.start_ns[index]), int(calls.end_ns[index])))
        except Exception as error:
            self.model.note_failed_sample(error)
        else:
            self.model.failed_samples = 0
            if totals:
                calls.totals[index] = totals
        calls.sampled[index] = sample.cost_ns > 0
        # Fitting the shapes and encoding the rows cost about as much again as reading them.
        pump_ns = 2 * (time.thread_time_ns() - began_ns)
        caller_ns = sample.cost_ns + detail.checking_ns
        calls.signature(index).budget.charge(caller_ns + pump_ns + HIDDEN_NS_A_SAMPLE)

    def _learn_from_samples(self, calls: Calls) -> None:
        """Have the plans describe the samples, and note each sample's sizes in their terms."""
        for _ in range(2):
            for index, totals in calls.totals.items():
                signature = calls.signature(index)
                calls.sizes[index] = self._builder(signature, True).observe(
                    signature.inputs, totals
                )
            if not self._rebuild_plans():  # otherwise the symbols may have changed
                return

    def _rebuild_plans(self) -> bool:
        """Replace the plans that are out of date. Returns whether there were any."""
        stale = [builder for builder in self._builders.values() if builder.is_stale]
        if stale and self.network is None:
            self.network = self._describe([row for builder in stale for row in builder.rows])
            self._service.report_network(self.network)
        for builder in stale:
            assert self.network is not None
            if builder.plan is not None:
                self._service.retire_plan(builder.plan)
            plan = builder.build(self.network, self._layer_of, self._service.new_guid)
            self._service.report_plan(plan)
        return bool(stale)

    def _describe(self, rows: Sequence[Row]) -> Network:
        model = self.model
        why = model.why_no_layers or (model.why_none_yet if model.share else "the budget is 0")
        settings = model.settings | ({WHY_NO_LAYERS: why} if why and not rows else {})
        return Network(
            self._service.new_guid(),
            model.name,
            tuple({row.name: self._layer_of(row) for row in paced(rows)}.values()),
            weights_hash=model.file_hash,
            load_ns=model.load_ns,
            settings=tuple((name, str(value)[:255]) for name, value in settings.items()),
        )

    def _layer_of(self, row: Row) -> Layer:
        if row.name not in self._layers:
            guid = self._service.new_guid()
            self._layers[row.name] = Layer(guid, row.name, row.op, row.sources, module=row.module)
        return self._layers[row.name]

    def _builder(self, signature: Signature, with_rows: bool) -> PlanBuilder:
        if (key := (signature.group, with_rows)) not in self._builders:
            self._builders[key] = PlanBuilder(self.model.declared)
        return self._builders[key]

    def _place(self, signature: Signature) -> PlanBuilder:
        """The builder whose plan describes a signature. Its sizes there are left in `sizes`."""
        for with_rows in True, False:
            builder = self._builder(signature, with_rows)
            if (sizes := builder.sizes_for(signature.inputs)) is not None:
                signature.sizes = sizes
                return builder
        raise AssertionError("the plan without rows has seen all inputs")


def _is_constant(values: list[Any]) -> bool:
    return values[0] is values[-1] and values.count(values[0]) == len(values)


def _column(values: list[int]) -> Column:
    if _is_constant(values):
        return np.full(len(values), values[0], np.int64)
    return np.fromiter(values, np.int64, len(values))


def _details(values: list[Any]) -> dict[int, Detail]:
    """The details of those queued calls that have any, by the call's index."""
    details = values[DETAIL::FIELDS]
    return {index: details[index] for index in compress(range(len(details)), details)}


def _is_done(detail: Detail, deadline: float) -> bool:
    """Whether a call's device has finished, or failed, by the deadline."""
    try:
        while detail.clock is not None and not detail.clock.is_done():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
    except Exception as error:
        detail.clock, detail.error_type = None, detail.error_type or type(error).__name__
    return True


def _inferences(calls: Calls, builder: PlanBuilder, kinds: list[int]) -> Inferences:
    """The calls of these signatures, as runs of the builder's plan."""
    plan = builder.plan
    assert plan is not None
    is_member = np.zeros(len(calls.signatures), bool)
    is_member[kinds] = True
    mine = np.flatnonzero(is_member[calls.kinds])
    kind_of = calls.kinds[mine]
    detailed = {
        index: int(np.searchsorted(mine, index))
        for index in calls.details
        if is_member[calls.kinds[index]]
    }
    sampled = {index: place for index, place in detailed.items() if index in calls.totals}

    def column(values: Iterator[int]) -> Column:
        return np.fromiter(values, np.int64)[kind_of]

    given = dict.fromkeys(fact for kind in kinds for fact in calls.signatures[kind].facts)
    noted = {facts.SAMPLED: calls.sampled[mine]}
    for fact in given:
        noted[fact] = column(x.facts.get(fact, NOT_MEASURED) for x in calls.signatures)
    if sampled:
        noted[facts.ABNORMAL_VALUES] = abnormal = np.full(len(mine), NOT_MEASURED, np.int64)
        abnormal[list(sampled.values())] = [calls.details[x].abnormal_values for x in sampled]
    for symbol in plan.symbols:
        sizes = column(x.sizes.get(symbol, NOT_MEASURED) for x in calls.signatures)
        for index, place in sampled.items():
            sizes[place] = calls.sizes[index].get(symbol, NOT_MEASURED)
        noted[facts.size_fact(symbol)] = sizes

    starts, own, repeats = row_times(
        plan, len(mine), {at: calls.totals[i] for i, at in sampled.items()}
    )
    spans = np.zeros((len(mine), len(NO_SPAN)), np.uint8)
    if any(calls.spans):
        joined = b"".join([calls.spans[index] or NO_SPAN for index in mine.tolist()])
        spans = np.frombuffer(joined, np.uint8).reshape(spans.shape)
    start_ns, end_ns = calls.start_ns[mine], calls.end_ns[mine]
    errors = {place: calls.details[index].error_type for index, place in detailed.items()}
    return Inferences(
        plan,
        sequence=calls.sequence[mine],
        thread_id=calls.thread_id[mine],
        start_ns=start_ns,
        end_ns=end_ns,
        wait_ns=calls.wait_ns[mine],
        cpu_ns=np.minimum(calls.cpu_ns[mine], end_ns - start_ns),
        layer_start_ns=starts,
        layer_ns=own,
        trace_id=spans[:, 8:24],
        parent_span_id=spans[:, 24:],
        trace_flags=spans[:, 0],
        errors={place: name[:200] for place, name in errors.items() if name},
        facts=noted,
        layer_calls=repeats,
    )
