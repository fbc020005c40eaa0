"""Writes inferences as Arm's standard timeline packets: 260 bytes a layer, from a template.

The low half of each GUID counts within the inference and the high half counts inferences. So one
multiply-add over the template gives every GUID, and only the times and thread ids are scattered.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ....model import NOT_MEASURED, Column, Inferences, Plan
from ...packets import Piece
from .messages import END, START, MessageWriter

PIECE_BYTES = 512 << 10
INFERENCE_BYTES, EXECUTION_BYTES, EVENT_BYTES = 156, 260, 64
FIRST_SERIAL, END_SERIAL = 1 << 30, 1 << 31
"""The high half. When it runs out, the top byte of the low half moves on."""


@dataclass(frozen=True, slots=True)
class _Template:
    words: NDArray[np.uint32]
    is_serial: NDArray[np.uint32]
    times: NDArray[np.intp]
    """The first word of each event's time, in the order that the events happen."""


class InferenceWriter:
    """Encodes inferences as timeline packets, keeping a template for each plan."""

    def __init__(self) -> None:
        self._templates: dict[int, _Template] = {}
        self._serial, self._era = FIRST_SERIAL, 0

    def forget(self, plan: Plan) -> None:
        self._templates.pop(plan.guid, None)

    def forget_all(self) -> None:
        self._templates.clear()

    def write(self, block: Inferences, messages: MessageWriter) -> Iterator[Piece]:
        if not len(block):
            return
        timed = block.layer_ns.min(axis=1, initial=0) > NOT_MEASURED
        timed[list(block.errors)] = False
        timed &= bool(block.plan.workloads)
        edges = [0, *(np.flatnonzero(timed[1:] != timed[:-1]) + 1).tolist(), len(block)]
        step = max(1, PIECE_BYTES // (EXECUTION_BYTES * (len(block.plan.workloads) + 1)))
        for start, stop in itertools.pairwise(edges):
            if timed[start]:
                for at in range(start, stop, step):
                    yield self._write_timed(block, slice(at, min(at + step, stop)))
            else:
                for index in range(start, stop):
                    yield self._write_untimed(block, index, messages)

    def _take_serials(self, count: int) -> int:
        if self._serial + count > END_SERIAL:
            self._serial, self._era = FIRST_SERIAL, (self._era + 1) % 256
            self._templates.clear()
        self._serial += count
        return self._serial - count

    def _write_timed(self, block: Inferences, chosen: slice) -> Piece:
        """Write inferences with an execution for each layer, by filling in the plan's template."""
        first = self._take_serials(count := chosen.stop - chosen.start)
        if (template := self._templates.get(block.plan.guid)) is None:
            template = self._templates[block.plan.guid] = _template(block.plan, self._era)
        serials = np.arange(first, first + count, dtype=np.uint32)
        out = serials[:, None] * template.is_serial
        out += template.words
        times: Column = np.empty((count, len(template.times)), np.int64)
        times[:, 0], times[:, -1] = block.start_ns[chosen], block.end_ns[chosen]
        times[:, 1:-1:2] = block.layer_start_ns[chosen]
        times[:, 2:-1:2] = block.layer_start_ns[chosen] + block.layer_ns[chosen]
        out[:, template.times] = times
        out[:, template.times + 1] = times >> 32
        out[:, template.times + 2] = block.thread_id[chosen, None]
        return Piece(out.astype("<u4", copy=False).data.cast("B"), count, divisible=True)

    def _write_untimed(self, block: Inferences, index: int, out: MessageWriter) -> Piece:
        """Write a failed or untimed inference. It has no executions, so a label names its plan."""
        guid, thread = self._take_serials(1) << 32 | self._era << 24, int(block.thread_id[index])
        _open_inference(out, guid, block.plan, int(block.start_ns[index]), thread)
        out.tag(guid, "plan", block.plan.guid)
        out.tag(guid, "error", block.errors.get(index))
        out.event(guid, END, int(block.end_ns[index]), thread)
        return Piece(out.take(), 1)


def _open_inference(out: MessageWriter, guid: int, plan: Plan, time_ns: int, thread: int) -> None:
    out.entity(guid, "inference")
    out.link(plan.network.guid, "execution_of", guid)
    out.event(guid, START, time_ns, thread)


def _template(plan: Plan, era: int) -> _Template:
    """Build a plan's template, by writing one inference under two serials.

    The words that differ are where the serial goes.
    """
    (zero, times), (one, _) = (_one_inference(plan, serial << 32 | era << 24) for serial in (0, 1))
    return _Template(zero, one - zero, np.array(times) // 4 + 1)


def _one_inference(plan: Plan, first_guid: int) -> tuple[NDArray[np.uint32], list[int]]:
    guids = itertools.count(first_guid)
    out, inference = MessageWriter(guids), next(guids)
    events = [out.reserve(INFERENCE_BYTES) + INFERENCE_BYTES - EVENT_BYTES]
    _open_inference(out, inference, plan, 0, 0)
    for workload in plan.workloads:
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
