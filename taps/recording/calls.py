"""The calling thread's side of a tapped model: it times a call, and queues seven values."""

import logging
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from time import monotonic_ns, thread_time_ns
from typing import Any

from ...pipe.model import NOT_MEASURED, Fact, now_ns
from ...pipe.service.recording.caller import TRACING, current_span, this_thread, uses_tracing
from ..injection.environment import tell_of_error
from ..injection.interruptions import pass_on_interruption
from .abnormal_values import count_abnormal
from .budget import Budget, size_class
from .plans import Declared, Inputs
from .rows import DeviceClock, Sample

log = logging.getLogger(__name__)

SIGNATURE, START, END, THREAD, CPU, SPAN, DETAIL, FIELDS = range(8)
"""The place of each value in a queued call."""
QUICK = -2
"""In place of a quick call's processor time. Its start and end are times of `monotonic_ns`."""

MAX_QUEUED_CALLS, MAX_QUEUED_SAMPLES = 1 << 16, 256
WAKE_CALLS, WAKE_SAMPLES = MAX_QUEUED_CALLS // 4, MAX_QUEUED_SAMPLES // 2
"""With so many in its queue, a model does not wait for the pump's next turn."""
MAX_SIGNATURES = 4096
MAX_GROUPS = 32
"""Calls of any further kind are counted and timed, without their shapes or layers."""
MAX_INPUTS = 512
MAX_FAILED_SAMPLES = 3
"""After so many in a row, a model's layers are no longer timed."""

Keywords = dict[str, Any]


@dataclass(slots=True)
class Detail:
    """What only some calls have."""

    sample: Sample | None = None
    clock: DeviceClock | None = None
    error_type: str | None = None
    abnormal_values: int = NOT_MEASURED
    checking_ns: int = 0
    """What counting those cost."""


class CallGroup:
    """A model's calls that have the same inputs and ranks. They share a plan and a budget."""

    __slots__ = ("_pattern", "budget")

    def __init__(self, share: float) -> None:
        self.budget = Budget(share)
        self._pattern: list[int] | None = None
        """For each size of each input: its constant value, or below 0 the number of its class."""

    def admit(self, inputs: Inputs) -> None:
        """Ask for a sample at once if a size varies, or two differ, for the first time.

        Without one, the plan could not describe the call. It happens twice a size at most.
        """
        sizes = [size for _, shape in inputs for size in shape]
        classes: dict[tuple[int, int], int] = {}
        pattern = [
            new if old == new else classes.setdefault((old, new), -2 - len(classes))
            for old, new in zip(self._pattern or sizes, sizes, strict=True)
        ]
        if pattern != self._pattern:
            self._pattern, self.budget.countdown = pattern, 0


class TappedModel:
    """One loaded model of another runtime, and the queue of its calls."""

    __slots__ = ("__dict__", "is_traced", "queue", "running")  # a quick call reads one cache line

    def __init__(
        self,
        name: str,
        settings: Mapping[str, object],
        *,
        declared: Declared | None = None,
        load_ns: int | None = None,
        why_no_layers: str | None = None,
    ) -> None:
        self.name, self.settings = name, dict(settings)
        self.declared, self.load_ns = declared or {}, load_ns
        self.file_hash: str | None = None
        self.why_no_layers = why_no_layers
        """None while the tap can time layers."""
        self.why_none_yet: str | None = None
        """Why a sample could not be taken, though a later one may be."""
        self.is_unloaded = self.is_traced = self.has_woken_pump = False
        self.wake_pump: Callable[[], object] = lambda: None
        self.queue: list[Any] = []
        self.signatures: dict[Hashable, Signature] = {}
        """By a key of the tap's choosing, which is cheap to make from a call's arguments."""
        self.running = self.lost = self.queued_samples = self.failed_samples = 0
        self.reset(0)

    def reset(self, share: float) -> None:
        """Start sampling afresh, with this budget."""
        self.share = share
        self._groups: dict[Hashable, CallGroup] = {}
        self.unknown = Signature(self, CallGroup(0), (), {})
        """For a call whose inputs the tap cannot read."""
        self.forget_signatures()

    def forget_signatures(self) -> None:
        for signature in list(self.signatures.values()):
            signature.quick_calls = 0  # a tap may still hold it
        self.signatures.clear()

    def add_signature(
        self,
        key: Hashable,
        inputs: Inputs,
        kind: Hashable = None,
        facts: Mapping[Fact, int] | None = None,
    ) -> "Signature":
        """The signature of a call with new inputs. Calls of another `kind` get another plan."""
        group_key = kind, *((name, len(shape)) for name, shape in inputs)
        if group_key not in self._groups and len(self._groups) < MAX_GROUPS:
            self._groups.setdefault(group_key, CallGroup(self.share))
        group = self._groups.get(group_key)
        if group is None or len(inputs) > MAX_INPUTS:
            signature = self.unknown
        else:
            group.admit(inputs)
            signature = Signature(self, group, inputs, facts or {})
        if len(self.signatures) >= MAX_SIGNATURES:
            self.forget_signatures()
        self.signatures[key] = signature
        return signature

    def span(self) -> bytes | None:
        """The caller's current span, if the program uses tracing."""
        self.is_traced = uses_tracing()
        return current_span() if self.is_traced else None

    def poll(self) -> None:
        """Queue any calls that have ended unseen. The pump calls this before it takes them."""

    def unload(self) -> None:
        """Note that the model is gone. The pump reports it, after the last calls."""
        self.is_unloaded = True

    def note_failed_sample(self, error: Exception) -> None:
        pass_on_interruption(error)
        log.debug("the layers of %s could not be timed", self.name, exc_info=error)
        self.failed_samples += 1
        if self.failed_samples >= MAX_FAILED_SAMPLES:
            self.why_no_layers = f"sampling failed: {error}"
            tell_of_error(f"timing the layers of {self.name} was given up", error)


class Signature:
    """The input shapes and facts of a call, worked out once for all calls that have them."""

    __slots__ = (
        "_watched", "budget", "device", "facts", "group", "inputs", "model", "quick_calls",
        "size_class", "sizes",
    )  # fmt: skip

    def __init__(
        self, model: TappedModel, group: CallGroup, inputs: Inputs, facts: Mapping[Fact, int]
    ) -> None:
        self.model, self.group, self.inputs, self.facts = model, group, inputs, facts
        self.budget, self.size_class = group.budget, size_class(shape for _, shape in inputs)
        self.quick_calls = self._watched = 0
        """How many more calls need no attention. Of short calls, the budget watches only some."""
        self.device: Any = None
        """What a tap needs to time these calls by a device's clock, if it must."""
        self.sizes: Mapping[str, int] = {}
        """The values that it gives the symbols of its plan. The pump keeps this up to date."""

    def start_sample(self, start: Callable[..., Sample | None], *arguments: Any) -> Any:
        """Call `start` for a sample, if one may be taken. Ask once the countdown is 0 or less."""
        model, sample = self.model, None
        allowed = model.share and not model.why_no_layers and self is not model.unknown
        if allowed and model.queued_samples < MAX_QUEUED_SAMPLES:
            try:
                sample = start(*arguments)
            except Exception as error:
                model.note_failed_sample(error)
        if sample is None:
            self.budget.skip()
        else:
            self.budget.spend()
        return sample

    def quick_call(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: Keywords | None
    ) -> Any:
        """Make one of the `quick_calls`, and record no more than its thread, span and times.

        A model leaves the caches cold, so each step here costs about 0.1 µs.
        """
        model, detail = self.model, None
        self.quick_calls -= 1
        start_ns = monotonic_ns()
        model.running += 1
        try:
            return function(*arguments, **keywords) if keywords else function(*arguments)
        except BaseException as error:
            detail = Detail(error_type=type(error).__name__)
            raise
        finally:
            model.running -= 1  # first, as a signal handler may raise at any call
            end_ns, span = monotonic_ns(), current_span() if model.is_traced else None
            model.queue += self, start_ns, end_ns, this_thread.id, QUICK, span, detail

    def call(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: Keywords | None = None,
        detail: Detail | None = None,
    ) -> Any:
        """Make a call and record it. Its result or its exception passes through."""
        if self.quick_calls > 0 and detail is None:
            return self.quick_call(function, arguments, keywords)
        model = self.model
        self.budget.countdown -= 1
        # The kernel most often preempts a thread as it reads this clock, and the caller sees that.
        start_ns = now_ns()
        cpu_ns = thread_time_ns()
        model.running += 1
        try:
            return function(*arguments, **keywords or {})
        except BaseException as error:
            detail = detail or Detail()
            detail.error_type = type(error).__name__
            raise
        finally:
            model.running -= 1
            cpu_ns = thread_time_ns() - cpu_ns
            end_ns = now_ns()
            if detail is not None and detail.sample is not None:
                began_ns = thread_time_ns()
                detail.abnormal_values = count_abnormal([*arguments, *(keywords or {}).values()])
                detail.checking_ns = thread_time_ns() - began_ns
            span = model.span() if TRACING in sys.modules else None
            self._end(start_ns, end_ns, this_thread.id, cpu_ns, span, detail)
            if (
                self.budget.stride
                and not detail
                and len(model.queue) < MAX_QUEUED_CALLS * FIELDS // 2
            ):
                self._watched += 1
                self.quick_calls = self.budget.take_quick_calls(self._watched)

    def begin(self, detail: Detail | None = None) -> Callable[[str | None, int | None], None]:
        """Begin an asynchronous call. Returns what ends it, on any thread.

        That takes the name of any error, and the call's duration if it did not end just now.
        """
        thread_id, span = this_thread.id, self.model.span()
        self.budget.countdown -= 1
        self.model.running += 1
        start_ns = now_ns()

        def end(error_type: str | None, duration_ns: int | None) -> None:
            self.model.running -= 1
            end_ns = now_ns() if duration_ns is None else start_ns + duration_ns
            more = replace(detail or Detail(), error_type=error_type) if error_type else detail
            self._end(start_ns, end_ns, thread_id, NOT_MEASURED, span, more)

        return end

    def _end(
        self,
        start_ns: int,
        end_ns: int,
        thread_id: int,
        cpu_ns: int,
        span: bytes | None,
        detail: Detail | None,
    ) -> None:
        """Queue a call, and keep the queue within its bound."""
        model = self.model
        if detail is None:
            self.budget.watch(self.size_class, end_ns - start_ns, cpu_ns)
        else:
            self._stop(detail)
        if (queued := len(model.queue)) < MAX_QUEUED_CALLS * FIELDS:
            model.queue += self, start_ns, end_ns, thread_id, cpu_ns, span, detail
        else:
            model.lost += 1
        is_filling = queued > WAKE_CALLS * FIELDS or model.queued_samples > WAKE_SAMPLES
        if is_filling and not model.has_woken_pump:
            model.has_woken_pump = True
            model.wake_pump()

    def _stop(self, detail: Detail) -> None:
        if detail.clock is not None:
            try:
                detail.clock.stop()
            except Exception as error:  # the device has failed, and the program will hear of it
                pass_on_interruption(error)
                detail.clock, detail.error_type = None, detail.error_type or type(error).__name__
        if detail.sample is not None:
            try:
                detail.sample.stop()
                self.model.queued_samples += 1
            except Exception as error:
                detail.sample = None
                pass_on_interruption(error)
                if detail.error_type is None:
                    self.model.note_failed_sample(error)
