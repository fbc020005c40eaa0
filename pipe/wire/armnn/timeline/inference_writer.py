"""Writes inferences as Arm's standard timeline packets: 260 bytes a layer, from a template.

The low half of each GUID counts within the inference and the high half counts inferences. So one
multiply-add over the template gives every GUID, and only the times and thread ids are scattered.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ....model import NOT_MEASURED, Column, Inferences, Plan
from ...packets import HEADER_BYTES, MAX_BODY, Piece
from ...values import to_json
from ..strings import escape
from .messages import END, LABEL_PIECE, START, MessageWriter
from .structure import leaf_mask

PIECE_BYTES = 512 << 10
MAX_TEMPLATES = 8
"""For each plan: a model with branches runs different rows in different inferences."""
INFERENCE_BYTES, EXECUTION_BYTES, EVENT_BYTES = 156, 260, 64
FIRST_SERIAL, END_SERIAL = 1 << 30, 1 << 31
"""The high half. When it runs out, the top byte of the low half moves on."""


@dataclass(frozen=True, slots=True)
class _Template:
    words: NDArray[np.uint32]
    is_serial: NDArray[np.uint32]
    times: NDArray[np.intp]
    """The first word of each event's time, in the order that the events happen."""


@dataclass(slots=True)
class _PlanTemplates:
    """A plan's templates, by the rows that ran and whether labels follow the opening."""

    leaves: NDArray[np.bool_]
    templates: dict[tuple[bytes, bool], _Template] = field(default_factory=dict)


class InferenceWriter:
    """Encodes inferences as timeline packets, with an execution for each leaf that ran."""

    def __init__(self) -> None:
        self._plans: dict[int, _PlanTemplates] = {}
        self._serial, self._era = FIRST_SERIAL, 0

    def forget(self, plan: Plan) -> None:
        self._plans.pop(plan.guid, None)

    def forget_all(self) -> None:
        self._plans.clear()

    def write(self, block: Inferences, messages: MessageWriter) -> Iterator[Piece]:
        """Yield the packets. Runs that need no labels, as most do, are written many at once."""
        if not len(block):
            return
        leaves = self._templates_of(block.plan).leaves
        ran = (block.layer_ns > NOT_MEASURED) & leaves
        ran[list(block.errors)] = False
        if block.layer_calls is not None:
            ran &= block.layer_calls > 0
        plain = (ran == leaves).all(axis=1) & bool(leaves.any() and not block.plan.symbols)
        if block.layer_calls is not None:
            plain &= (block.layer_calls[:, leaves] == 1).all(axis=1)
        edges = [0, *(np.flatnonzero(plain[1:] != plain[:-1]) + 1).tolist(), len(block)]
        step = max(1, PIECE_BYTES // (EXECUTION_BYTES * (len(leaves) + 1)))
        for start, stop in itertools.pairwise(edges):
            if plain[start]:
                for at in range(start, stop, step):
                    first = self._take_serials(count := min(step, stop - at))
                    data = self._fill(block, slice(at, at + count), first, leaves, labelled=False)
                    yield Piece(data, count, divisible=True)
            else:
                for index in range(start, stop):
                    yield self._write_labelled(block, index, ran[index], messages)

    def _templates_of(self, plan: Plan) -> _PlanTemplates:
        if plan.guid not in self._plans:
            self._plans[plan.guid] = _PlanTemplates(np.array(leaf_mask(plan), bool))
        return self._plans[plan.guid]

    def _take_serials(self, count: int) -> int:
        if self._serial + count > END_SERIAL:
            self._serial, self._era = FIRST_SERIAL, (self._era + 1) % 256
            self._plans.clear()
        self._serial += count
        return self._serial - count

    def _fill(
        self, block: Inferences, chosen: slice, first: int, ran: NDArray[np.bool_], labelled: bool
    ) -> memoryview:
        """Inferences with an execution for each row in `ran`, made by filling in a template."""
        templates, key = self._templates_of(block.plan).templates, (ran.tobytes(), labelled)
        if (template := templates.get(key)) is None:
            if len(templates) >= MAX_TEMPLATES:
                del templates[next(iter(templates))]
            template = templates[key] = _template(block.plan, ran, labelled, self._era)
        count, rows = chosen.stop - chosen.start, slice(None) if ran.all() else ran
        serials = np.arange(first, first + count, dtype=np.uint32)
        out = serials[:, None] * template.is_serial
        out += template.words
        times: Column = np.empty((count, len(template.times)), np.int64)
        times[:, 0], times[:, -1] = block.start_ns[chosen], block.end_ns[chosen]
        times[:, 1:-1:2] = starts = block.layer_start_ns[chosen, rows]
        times[:, 2:-1:2] = starts + block.layer_ns[chosen, rows]
        out[:, template.times] = times
        out[:, template.times + 1] = times >> 32
        out[:, template.times + 2] = block.thread_id[chosen, None]
        return out.astype("<u4", copy=False).data.cast("B")

    def _write_labelled(
        self, block: Inferences, index: int, ran: NDArray[np.bool_], out: MessageWriter
    ) -> Piece:
        """Write one inference, with labels for what its executions do not say."""
        plan, serial = block.plan, self._take_serials(1)
        guid = serial << 32 | self._era << 24
        if not ran.any() or (ran != self._templates_of(plan).leaves).any():
            out.tag(guid, "plan", plan.guid)
        out.tag(guid, "error", block.errors.get(index))
        if sizes := block.sizes(index):
            _tag_if_short(out, guid, "sizes", sizes)
        if block.layer_calls is not None and ((calls := block.layer_calls[index, ran]) > 1).any():
            stretches = [[n, len(list(rows))] for n, rows in itertools.groupby(calls.tolist())]
            _tag_if_short(out, guid, "calls", stretches)
        data = self._fill(block, slice(index, index + 1), serial, ran, labelled=True)
        opening = HEADER_BYTES + INFERENCE_BYTES
        return Piece(b"".join([data[:opening], out.take(), data[opening:]]), 1)


def _tag_if_short(out: MessageWriter, guid: int, attribute: str, value: object) -> None:
    """An inference's label must be one piece, so that a reader holds little for each."""
    if len(escape(text := to_json(value))) <= LABEL_PIECE:
        out.tag(guid, attribute, text)


def _template(plan: Plan, ran: NDArray[np.bool_], labelled: bool, era: int) -> _Template:
    """Build a template, by writing one inference under two serials.

    The words that differ are where the serial goes.
    """
    (zero, times), (one, _) = (
        _one_inference(plan, ran, labelled, serial << 32 | era << 24) for serial in (0, 1)
    )
    return _Template(zero, one - zero, np.array(times) // 4 + 1)


def _one_inference(
    plan: Plan, ran: NDArray[np.bool_], labelled: bool, first_guid: int
) -> tuple[NDArray[np.uint32], list[int]]:
    guids = itertools.count(first_guid)
    out, inference = MessageWriter(guids), next(guids)
    events = [out.reserve(INFERENCE_BYTES) + INFERENCE_BYTES - EVENT_BYTES]
    out.entity(inference, "inference")
    out.link(plan.network.guid, "execution_of", inference)
    out.event(inference, START, 0, 0)
    if labelled:
        out.reserve(MAX_BODY)  # ends the packet, so that those of the labels can follow it
    for workload in itertools.compress(plan.workloads, ran):
        end, execution = out.reserve(EXECUTION_BYTES) + EXECUTION_BYTES, next(guids)
        events += end - 2 * EVENT_BYTES, end - EVENT_BYTES
        out.entity(execution, "workload_execution")
        out.link(inference, "child", execution)
        out.link(workload.guid, "execution_of", execution)
        out.event(execution, START, 0, 0)
        out.event(execution, END, 0, 0)
    events.append(out.reserve(EVENT_BYTES))
    out.event(inference, END, 0, 0)
    return np.frombuffer(out.take(), "<u4"), events
