"""The one profiling service that all taps of a process share, and their models."""

import multiprocessing
import os
import threading
import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

from ...errors import ConfigurationError
from ...pipe import ProfilingOptions, ProfilingService
from ...pipe.capture.writer import sibling
from ...pipe.fork import restart_after_fork
from ...pipe.model import Inferences
from ...pipe.service.counters import ArmNNCounters
from ..injection import environment
from .calls import TappedModel
from .queued_calls import take_calls
from .quick_clock import QuickClock
from .reporter import ModelReporter

MAX_NAMES = 256
"""The models of one name that are told apart by a number. Any more share the name."""
_MAX_REMEMBERED_NAMES = 4096


class TapService:
    """Starts the service with the first model, and gives its pump every model's calls.

    It implements `IInitialiseProfilingService` and `IReportStructure`, as our runtime does.
    """

    def __init__(self) -> None:
        self.versions: dict[str, str] = {}
        """Of the runtimes that are tapped."""
        self._service: ProfilingService | None = None
        self._counters: ArmNNCounters | None = None
        self._share = 0.0
        self._queued = 0
        self._clock = QuickClock()
        self._new_models: deque[TappedModel] = deque()
        self._reporters: list[ModelReporter] = []
        self._names: dict[str, list[Hashable]] = {}
        self._lock = threading.RLock()

    def start(self, options: ProfilingOptions | None, share: float | None) -> ProfilingService:
        """Start a service, in place of any that is running. The models move over to it."""
        share = environment.budget() if share is None else share
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
            raise ConfigurationError(f"the budget is a share from 0 to 1, not {share!r:.80}")
        with self._lock:
            options = _for_this_process(options or ProfilingOptions())
            service = ProfilingService(
                options, initialiser=self, reporter=self, versions=self.versions
            )
            if self._service is None:
                restart_after_fork(self._renew_lock)
            else:
                self._service.close()
            self._new_models += [reporter.model for reporter in self._reporters]
            self._reporters, self._service = [], service
            self._share = share if options.enabled else 0
            for model in self._new_models:
                model.queue.clear()
                model.reset(self._share)
                model.lost = model.queued_samples = 0
            service._add_source(self)
            return service.start()

    def add(self, model: TappedModel, owner: object, identity: Hashable) -> TappedModel:
        """Record a model for as long as `owner` lives.

        Models of one name and different `identity` get a number, so that reports keep them apart.
        """
        environment.tell_launcher(environment.LOADED)
        with self._lock:
            if self._service is None:
                self._start_by_environment()
            has_room = len(self._names) < _MAX_REMEMBERED_NAMES
            known = self._names.setdefault(model.name, []) if has_room else []
            if identity not in known and len(known) < MAX_NAMES:
                known.append(identity)
            if identity in known[1:]:
                model.name += f"#{known.index(identity) + 1}"
            model.reset(self._share)
            model.wake_pump = self._wake_pump
            weakref.finalize(owner, model.unload).atexit = False
            if self._service and self._service.options.enabled and not self._service._closed:
                self._new_models.append(model)
        return model

    def initialise_profiling_service(self, service: ProfilingService) -> None:
        """Register Arm NN's counters."""
        self._counters = service._register_armnn_counters()

    def report_structure(self, service: ProfilingService) -> None:
        """Report every model that has run, for a profiler that has just attached."""
        for reporter in list(self._reporters):
            for plan in reporter.structure():
                service.report_plan(plan)

    def is_busy(self) -> bool:
        """For the pump: whether calls have been queued since it last asked, or took them."""
        before, self._queued = self._queued, sum(len(model.queue) for model in self._models())
        return self._queued > before

    def take(self, flush: bool) -> tuple[list[Inferences], int]:
        """For the pump: the calls since its last turn, and how many were dropped."""
        assert self._service is not None and self._counters is not None
        while self._new_models:
            self._reporters.append(ModelReporter(self._new_models.popleft(), self._service))
            self._counters.network_loads.add(1)
        blocks, lost, self._queued = [], 0, 0
        self._clock.renew()
        for reporter in list(self._reporters):
            model = reporter.model
            is_unloaded, calls = model.is_unloaded, take_calls(model, flush, self._clock)
            dropped, count = model.lost, len(calls or ())
            model.lost -= dropped
            try:
                blocks += reporter.columns(calls) if calls else []
            except Exception as error:
                environment.tell_of_error(f"calls of {model.name} were lost", error)
                lost += count
            lost += dropped
            reporter.sequence += count + dropped
            if reporter.network is not None:
                self._service._set_in_flight(reporter.network, max(model.running, 0))
            if is_unloaded and not model.queue:
                self._unload(reporter)
        return blocks, lost

    def discard(self) -> None:
        """Forget the parent's calls, in a forked child."""
        for model in self._models():
            model.queue.clear()
            model.running = model.lost = model.queued_samples = 0
            model.has_woken_pump = False
            model.reset(self._share)  # the samples that describe its plans may have been queued
        for reporter in self._reporters:
            reporter.sequence = 0

    def _models(self) -> list[TappedModel]:
        return [*self._new_models, *[reporter.model for reporter in self._reporters]]

    def _unload(self, reporter: ModelReporter) -> None:
        assert self._service is not None and self._counters is not None
        self._reporters.remove(reporter)
        reporter.model.forget_signatures()
        self._counters.network_unloads.add(1)
        if reporter.network is not None:
            self._service.report_unload(reporter.network)

    def _start_by_environment(self) -> None:
        try:
            self.start(None, None)
        except Exception as error:
            environment.tell_of_error("nothing was recorded", error)
            self.start(ProfilingOptions(enabled=False), 0)

    def _wake_pump(self) -> None:
        if self._service is not None:
            self._service._wake_pump()

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()


def _for_this_process(options: ProfilingOptions) -> ProfilingOptions:
    """The options, with a capture of its own if this is a spawned worker of `multiprocessing`.

    Such a worker imports the main module again, and would overwrite its parent's capture.
    """
    if options.record is None or multiprocessing.current_process().name == "MainProcess":
        return options
    return replace(options, record=sibling(Path(options.record), os.getpid()))


tap_service = TapService()
