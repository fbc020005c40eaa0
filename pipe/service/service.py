"""The profiling service: the one object that whatever is profiled talks to."""

import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, Self, runtime_checkable

from ...errors import ConfigurationError
from ..model import Counter, Network, Plan, Process
from ..sink import Sink, check_sinks
from . import lifecycle
from .counters import ArmNNCounters, CounterHandle, CounterRegistry
from .delivery.destination_queue import Accounting
from .delivery.destinations import Destinations
from .delivery.protocol_state import PUMP_TIMEOUT_S, ServiceParts
from .evidence import Evidence, Source
from .identity import this_process
from .options import ProfilingOptions
from .recording.call_recorder import CallRecorder
from .recording.catalogue import Catalogue
from .recording.pump import Pump
from .recording.recorder import Recorder
from .recording.ring import BEGUN, RUNNING, UNRECORDED, BulkSource, Ring

log = logging.getLogger(__name__)


@runtime_checkable
class IInitialiseProfilingService(Protocol):
    """Implemented by whatever registers counters when the service starts."""

    def initialise_profiling_service(self, service: "ProfilingService") -> None:
        """Register counters. Called once, before any profiler is sent the directory."""


@runtime_checkable
class IReportStructure(Protocol):
    """Implemented by whatever holds networks, so that a late profiler can be sent them."""

    def report_structure(self, service: "ProfilingService") -> None:
        """Report every loaded network and plan again, for a profiler that has just asked."""


def _on_background_thread() -> bool:
    """Whether this is one of layertap's threads, which must not wait for itself.

    Garbage collection may close a session on any thread.
    """
    return threading.current_thread().name.startswith("layertap-")


class ProfilingService:
    """Takes structure, timings and counters from any thread, and delivers them in the background.

    `versions` names whatever else bears on speed, such as libraries, for reports to compare.
    `settings` does the same for how the source is set up, such as its number of threads.
    """

    def __init__(
        self,
        options: ProfilingOptions | None = None,
        *,
        initialiser: IInitialiseProfilingService | None = None,
        reporter: IReportStructure | None = None,
        versions: Mapping[str, str] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self.options = options or ProfilingOptions()
        self._initialiser, self._reporter, self._versions = initialiser, reporter, versions or {}
        self._settings = dict(settings or {})
        self.process: Process = this_process(self._versions, self._settings)
        self._guids = itertools.count(1)
        self._ring = Ring(self.options.ring_bytes)
        self._catalogue, self._counters = Catalogue(), CounterRegistry()
        self._inherited_totals: Mapping[Counter, int] = {}
        self._destinations = Destinations(self.options)
        self._pump: Pump | None = None
        self._evidence: Evidence | None = None
        self._device_evidence: list[Source] = []
        self._started = self._closed = False

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _exports(self) -> bool:
        return self._destinations.exports

    def start(self) -> Self:
        """Have the counters registered, then start the background work. It waits for no peer."""
        if self._started or self._closed:
            return self
        self._started = True
        if self._initialiser is not None:
            self._initialiser.initialise_profiling_service(self)
        if self.options.enabled:
            self._destinations.open_files()
            if self._destinations.sinks or self.options.outgoing_capture:
                self._request_structure()
            self._start_threads()
            lifecycle.track(self)
        return self

    def flush(self, timeout_s: float = 10.0) -> bool:
        """Wait until all that is recorded has reached every destination. False on a timeout."""
        deadline = time.monotonic() + timeout_s
        if self._pump is None:
            return True
        return (
            not _on_background_thread()
            and self._pump.call(None, timeout_s)
            and self._destinations.wait_until_sent(deadline)
        )

    def close(self) -> None:
        """Flush, disconnect from the profilers and close the sinks. It may be called again."""
        if self._closed:
            return
        self._closed = True
        self._initialiser = self._reporter = None  # they usually hold this service: a cycle
        lifecycle.untrack(self)
        if _on_background_thread():
            threading.Thread(target=self._destinations.close, daemon=False).start()
        else:
            self._destinations.close()

    def wait_for_profiler(self, timeout_s: float) -> bool:
        """Wait until a profiler takes timings, so that no later inference is missed.

        It waits for every address, and returns whether any is ready.
        """
        connections, deadline = self._destinations.connections, time.monotonic() + timeout_s
        while not all(each.ready for each in connections) and time.monotonic() < deadline:
            time.sleep(0.002)
        return any(each.ready for each in connections)

    def add_sink(self, sink: Sink) -> None:
        """Add a sink, which gets the loaded networks and every inference from now on."""
        if self._closed:
            raise ConfigurationError("the profiling service is closed")
        check_sinks([sink])
        self._destinations.sinks.append(sink)
        if self._pump is not None:
            self._request_structure()
            self._pump.call(lambda: self._destinations.add_feed(sink), PUMP_TIMEOUT_S)
            lifecycle.track(self)

    def accounting(self) -> dict[str, Accounting]:
        """What became of every inference, for each address, file and sink."""
        if self._pump is not None:
            self._pump.call(None, PUMP_TIMEOUT_S)
        return self._destinations.accounting(self._ring.counts[UNRECORDED])

    def new_guid(self) -> int:
        """A new id for a network, layer, plan or workload, unique within this service."""
        return next(self._guids)

    def report_network(self, network: Network) -> None:
        """Announce a loaded network. Reporting it again changes nothing."""
        if self._evidence is not None and network.guid not in self._catalogue.live.networks:
            self._evidence.start_here()  # a load's page faults are not its first inference's
        self._update_catalogue(self._catalogue.add, network)

    def report_plan(self, plan: Plan) -> None:
        """Announce a prepared plan. Reporting it again changes nothing."""
        self._update_catalogue(self._catalogue.add, plan)

    def retire_plan(self, plan: Plan) -> None:
        """Announce that a plan will not run again."""
        self._update_catalogue(self._catalogue.remove, plan)

    def report_unload(self, network: Network) -> None:
        """Announce that a network was unloaded. Its plans are retired with it."""
        self._update_catalogue(self._catalogue.remove, network)

    def recorder(self, plan: Plan) -> Recorder:
        """A new recorder for a plan. Each thread or working memory that runs it needs its own."""
        return Recorder(*self._recording(), plan)

    def register_counter(
        self,
        category: str,
        name: str,
        description: str,
        *,
        units: str | None = None,
        absolute: bool = False,
        multiplier: float = 1.0,
        device: str | None = None,
        cores: int | None = None,
        counter_set: str | None = None,
        read: Callable[[], int] | None = None,
    ) -> CounterHandle:
        """Add a counter, at any time. `read` is asked for its running total, or its level."""
        counter = Counter(
            -1, category, name, description, units, absolute, multiplier, device, None, counter_set
        )
        handle = self._counters.register(counter, cores, read)
        self._destinations.wake()
        return handle

    def _call_recorder(
        self, plan: Plan, row_groups: Sequence[int], sampling: bool, sizes: memoryview
    ) -> CallRecorder:
        """For the runtime: a recorder of whole calls."""
        return CallRecorder(*self._recording(), plan, row_groups, sampling, sizes)

    def _warn_of_missing_profilers(self) -> None:
        """For `layertap run`: say now, and not later, which addresses have never answered."""
        for connection in self._destinations.connections:
            connection.warn_if_never_answered()

    def _add_evidence(self, source: Source) -> None:
        """For a backend: have the pump ask `source` for facts about its device."""
        self._device_evidence.append(source)

    def _add_source(self, source: BulkSource) -> None:
        """For the taps: have the pump take inferences from `source` at each turn."""
        self._ring.sources.append(source)

    def _wake_pump(self) -> None:
        """For the taps: have the pump take its next turn now."""
        self._ring.wake()

    def _set_in_flight(self, network: Network, count: int) -> None:
        """For the taps: say how many of a network's inferences are running."""
        self._catalogue.counts_of(network)[RUNNING] = count

    def _recording(self) -> tuple[Ring, Catalogue]:
        """Where a new recorder writes: nowhere that is read, if profiling is off or over."""
        if not self.options.enabled or self._closed:
            return Ring(1), Catalogue()
        return self._ring, self._catalogue

    def _register_armnn_counters(self) -> ArmNNCounters:
        """For the runtime: add Arm NN's five counters, as uids 0 to 4."""
        ring = self._ring
        handles = self._counters.register_armnn(lambda: ring.counts[BEGUN])
        self._destinations.wake()
        return handles

    def _restart_after_fork(self) -> None:
        """Become a new service with the same networks. The child's fork hook calls this."""
        self.process = this_process(self._versions, self._settings)
        self._ring.reset()
        self._catalogue.forget_inferences()
        self._inherited_totals = self._counters.totals()
        self._destinations.reset_after_fork()
        self._start_threads()

    def _update_catalogue(
        self, change: Callable[[Network | Plan], None], item: Network | Plan
    ) -> None:
        if self.options.enabled and not self._closed:
            change(item)

    def _request_structure(self) -> None:
        try:
            if (reporter := self._reporter) is not None:
                reporter.report_structure(self)
        except Exception:
            log.exception("the loaded networks could not be reported")

    def _start_threads(self) -> None:
        """Start the pump and the destinations.

        They refer to the service only weakly. A closed service in a cycle would wait for a full
        garbage collection, which a process with a large heap almost never makes.
        """
        this = weakref.ref(self)

        def request_structure() -> None:
            if (service := this()) is not None:
                service._request_structure()

        self._evidence = Evidence(self._device_evidence)
        self._pump = Pump(self._ring, self._catalogue, self._counters, self._evidence)
        parts = ServiceParts(
            self.process,
            self._ring,
            self._catalogue,
            self._pump,
            self._counters,
            self._inherited_totals,
            self.options.timeline,
            request_structure,
        )
        self._destinations.start(parts)
