"""Takes a model's queued calls, as columns. There may be ten thousand, so no step is for each."""

import time
from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np

from ...pipe.model import NOT_MEASURED, Column
from .calls import DETAIL, FIELDS, QUICK, SIGNATURE, SPAN, START, Detail, Signature, TappedModel
from .plans import Totals
from .quick_clock import QuickClock

DEVICE_TIMEOUT_S = 5.0


class Calls:
    """The calls of one turn of the pump: the first `count` of a queue."""

    def __init__(
        self, queue: list[Any], count: int, details: dict[int, Detail], clock: QuickClock
    ) -> None:
        def field(place: int) -> list[Any]:
            return queue[place : count * FIELDS : FIELDS]

        self.start_ns, self.end_ns, self.thread_id, self.cpu_ns = (
            _column(field(place)) for place in range(START, SPAN)
        )
        if (is_quick := self.cpu_ns == QUICK).any():
            self.cpu_ns[is_quick] = NOT_MEASURED
            offsets_ns = clock.offsets_ns(self.start_ns) * is_quick
            self.start_ns += offsets_ns
            self.end_ns += offsets_ns
        self.wait_ns = np.full(count, NOT_MEASURED, np.int64)
        self.spans: list[bytes | None] = field(SPAN)
        self.details = details
        """Of the calls that have any, by the call's index; likewise `totals` and `sizes`."""
        signatures: list[Signature] = field(SIGNATURE)
        distinct = signatures[:1] if _is_constant(signatures) else dict.fromkeys(signatures)
        numbers = {signature: at for at, signature in enumerate(distinct)}
        self.signatures = list(numbers)
        self.kinds = np.broadcast_to(np.int64(0), count)
        """Which of `signatures` each call has."""
        if len(numbers) > 1:
            self.kinds = np.fromiter(map(numbers.__getitem__, signatures), np.int64, count)
        self.totals: dict[int, Totals] = {}
        """The rows of the sampled calls."""
        self.sizes: dict[int, Mapping[str, int]] = {}
        self.sampled = np.zeros(count, np.int64)

    def __len__(self) -> int:
        return len(self.start_ns)

    def signature(self, index: int) -> Signature:
        return self.signatures[int(self.kinds[index])]


def take_calls(model: TappedModel, flush: bool, clock: QuickClock) -> Calls | None:
    """Remove a model's queued calls, up to the first on which a device is still working."""
    queue, deadline = model.queue, time.monotonic() + flush * DEVICE_TIMEOUT_S
    model.poll()
    model.queued_samples, model.has_woken_pump = 0, False
    listed = queue[DETAIL::FIELDS]
    count, details = len(listed), {}
    for index in compress(range(count), listed):
        if not _is_done(listed[index], deadline):
            count = index
            break
        details[index] = listed[index]
    calls = Calls(queue, count, details, clock) if count else None
    del queue[: count * FIELDS]
    return calls


def _is_constant(values: list[Any]) -> bool:
    return values[0] is values[-1] and values.count(values[0]) == len(values)


def _column(values: list[int]) -> Column:
    if _is_constant(values):
        return np.full(len(values), values[0], np.int64)
    return np.fromiter(values, np.int64, len(values))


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
