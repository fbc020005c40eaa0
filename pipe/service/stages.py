"""Profiles plain Python code as if it were a network, with a layer for each step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ...errors import ConfigurationError
from ..model import Layer, Network, Plan, Workload, now_ns
from .recording.recorder import Recorder
from .service import ProfilingService


class Stages:
    """Times a chain of named steps. Any number of threads or asyncio tasks may run it at once.

    with stages.run() as lap:
        decode()
        lap()
        resize()
        lap()
    """

    def __init__(
        self, service: ProfilingService, name: str, stages: Sequence[str], backend: str = "Python"
    ) -> None:
        if not stages or len(set(stages)) < len(stages):
            raise ConfigurationError(f"{name!r} needs at least one stage, and each name only once")
        layers: list[Layer] = []
        for step in stages:
            fed_by = tuple(layer.guid for layer in layers[-1:])
            layers.append(Layer(service.new_guid(), step, fed_by=fed_by))
        self.network = Network(service.new_guid(), name, tuple(layers))
        workloads = tuple(Workload(service.new_guid(), layer, backend) for layer in layers)
        self.plan = Plan(service.new_guid(), self.network, workloads)
        self._service = service
        self._idle: list[Recorder] = []
        self.report_structure(service)

    def report_structure(self, service: ProfilingService) -> None:
        service.report_network(self.network)
        service.report_plan(self.plan)

    @contextmanager
    def run(self) -> Iterator[Callable[[], None]]:
        """Record one inference. Call the function that this yields as each step ends.

        A run with too few or too many calls is timed only as a whole.
        """
        try:
            recorder = self._idle.pop()
        except IndexError:
            recorder = self._service.recorder(self.plan)
        ends: list[int] = []
        recorder.begin()
        try:
            yield lambda: ends.append(now_ns())
        except BaseException as error:
            finished = ends[: len(self.plan.workloads)]
            recorder.stamps[1 : 1 + len(finished)] = finished
            recorder.fail(type(error).__name__)
            raise
        else:
            if len(ends) == len(self.plan.workloads):
                recorder.stamps[1:] = ends
                recorder.commit()
            else:
                recorder.commit_untimed()
        finally:
            self._idle.append(recorder)
