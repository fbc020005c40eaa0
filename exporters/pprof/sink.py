"""Adds up a capture's layers, and gives each a stack: network, phase, modules, layer."""

from collections.abc import Iterator
from typing import Any

from ...analysis.groups import enclosing, folded_paths
from ...pipe.model import Batch
from ...pipe.statistics import Statistics
from ...pipe.statistics.phases import by_phase
from ...pipe.statistics.summary import outside_layers
from ...text import printable
from .encode import Sample, encode


class PprofProfile:
    """A sink that keeps the totals of a pprof profile. They are those of `layertap report`."""

    symbolic_plans = True

    def __init__(self) -> None:
        self._statistics: dict[tuple[str, str | None], Statistics] = {}
        """By service and phase."""
        self._span_unix_ns: list[int] = []

    def write(self, batch: Batch) -> None:
        for runs in filter(len, batch.inferences):
            for phase, mine in by_phase(runs):
                key = batch.process.service, phase
                if key not in self._statistics:
                    self._statistics[key] = Statistics()
                self._statistics[key].add(mine, batch.process.runtime_id)
            if batch.anchor:
                ends = int(runs.start_ns.min()), int(runs.end_ns.max())
                times = [*self._span_unix_ns, *(ns + batch.anchor.offset_ns for ns in ends)]
                self._span_unix_ns = [min(times), max(times)]
        for statistics in self._statistics.values():
            statistics.end(batch)

    def close(self) -> None:
        """Do nothing: the totals stay readable."""

    def render(self) -> bytes:
        """Return the profile as the content of a file."""
        samples = (
            sample
            for (service, phase), statistics in self._statistics.items()
            for network in statistics.to_json()["networks"]
            for sample in _samples(network, service, phase)
        )
        start_ns, end_ns = self._span_unix_ns or (0, 0)
        return encode(samples, start_ns, end_ns - start_ns)


def _samples(network: dict[str, Any], service: str, phase: str | None) -> Iterator[Sample]:
    """Yield a sample for each layer that ran, and for each part outside layers."""
    root = [network["name"], *filter(None, [phase])]

    def sample(frames: list[str], calls: int, total_ns: int, **more: str | None) -> Sample:
        labels = {"network": network["name"], "service": service, "phase": phase, **more}
        given = {key: printable(value) for key, value in labels.items() if value}
        return Sample([printable(name) for name in root + frames], calls, total_ns, given)

    paths = folded_paths(network["layers"])
    for layer in network["layers"]:
        if layer["total_ns"] is not None:
            modules = enclosing(".".join(paths[layer["module"]])) if layer["module"] else []
            frames = [*(path for path in modules if path != layer["name"]), layer["name"]]
            kind = {"op": layer["op"], "backend": layer["backend"]}
            yield sample(frames, layer["count"], layer["total_ns"], **kind)
    for part, total_ns in outside_layers(network).items():
        yield sample([f"({part})"], 0, total_ns)
