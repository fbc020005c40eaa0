"""The pump's side of a tapped model: it turns the queued calls into plans and columns."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ...pipe import ProfilingService
from ...pipe.model import NOT_MEASURED, Column, Inferences, Layer, Network, Plan, facts
from ...pipe.model.structure import WHY_NO_LAYERS
from ...pipe.pacing import paced
from ...pipe.service.recording.caller import NO_SPAN
from .calls import (
    CallGroup,
    Detail,
    Signature,
    TappedModel,
)
from .plans import PlanBuilder, Totals, row_times
from .queued_calls import Calls
from .rows import Row

HIDDEN_NS_A_SAMPLE = 100_000
"""What the calling thread pays outside a sample's own stamps, as it runs code that is cold."""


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

    def columns(self, calls: Calls) -> list[Inferences]:
        """The calls as inferences. Any new network or plan is reported."""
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
        return [_inferences(calls, self.sequence, *member) for member in members.items()]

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


def _inferences(calls: Calls, sequence: int, builder: PlanBuilder, kinds: list[int]) -> Inferences:
    """The calls of these signatures, as runs of the builder's plan, numbered from `sequence`."""
    plan = builder.plan
    assert plan is not None
    is_member = np.zeros(len(calls.signatures), bool)
    is_member[kinds] = True
    indices = np.arange(len(calls)) if is_member.all() else np.flatnonzero(is_member[calls.kinds])
    mine, count = (
        slice(None) if is_member.all() else indices,
        len(indices),
    )  # a slice copies nothing
    kind_of = calls.kinds[mine]
    detailed = {
        index: int(indices.searchsorted(index))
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
        noted[facts.ABNORMAL_VALUES] = abnormal = np.full(count, NOT_MEASURED, np.int64)
        abnormal[list(sampled.values())] = [calls.details[x].abnormal_values for x in sampled]
    for symbol in plan.symbols:
        sizes = column(x.sizes.get(symbol, NOT_MEASURED) for x in calls.signatures)
        for index, place in sampled.items():
            sizes[place] = calls.sizes[index].get(symbol, NOT_MEASURED)
        noted[facts.size_fact(symbol)] = sizes

    starts, own, repeats = row_times(
        plan, count, {at: calls.totals[i] for i, at in sampled.items()}
    )
    spans = np.broadcast_to(np.frombuffer(NO_SPAN, np.uint8), (count, len(NO_SPAN)))
    if any(calls.spans):
        joined = b"".join([calls.spans[index] or NO_SPAN for index in indices.tolist()])
        spans = np.frombuffer(joined, np.uint8).reshape(spans.shape)
    start_ns, end_ns = calls.start_ns[mine], calls.end_ns[mine]
    errors = {place: calls.details[index].error_type for index, place in detailed.items()}
    return Inferences(
        plan,
        sequence=indices + sequence,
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
