"""Explains a collector's history periodically, and publishes the findings that have not ended."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..analysis.explain import explain
from ..analysis.findings import Finding
from ..analysis.history.network_state import NetworkHistory
from ..analysis.history.sink import History
from .metrics import Totals, catalogue
from .metrics.table import Labels

MIN_INTERVAL_S = 5.0
CPU_SHARE = 0.03
"""The share of one core that explaining may take. A longer round is followed by a longer pause."""
SILENT_NS = 15 * 60 * 10**9
"""The findings of a network that has not run for this long are withdrawn."""

Listener = Callable[[Finding, bool], None]
"""Is told of a finding, with True when it appears and with False when it is over."""

_log = logging.getLogger(__name__)


class FindingPublisher:
    """Keeps `layertap.finding.cost` up to date, and tells listeners when findings come and go."""

    def __init__(
        self, history: History, totals: Totals, listeners: Sequence[Listener] = ()
    ) -> None:
        self._history, self._listeners = history, listeners
        self._due_s = 0.0
        self._explained: dict[str, tuple[int, list[Finding]]] = {}
        self._lasting: dict[tuple[Any, ...], Finding] = {}
        totals.watch(catalogue.FINDING_COST, self._costs_ns)

    def poll(self) -> None:
        """Publish, if that is due. A fault is logged, and does not stop the collector."""
        if time.monotonic() < self._due_s or self._history.is_replaying:
            return
        began_s = time.thread_time()
        try:
            self.publish()
        except Exception:
            _log.exception("could not explain the history")
        pause_s = max((time.thread_time() - began_s) / CPU_SHARE, MIN_INTERVAL_S)
        self._due_s = time.monotonic() + pause_s

    def publish(self) -> None:
        """Explain each network that has run since the last time, and publish what changed."""
        self._explained = {
            network.name: self._explain(network)
            for network in self._history.snapshot().networks
            if _is_running(network)
        }
        found = (f for _, findings in self._explained.values() for f in findings)
        before = self._lasting
        self._lasting = {(*_labels(f), f.kind): f for f in found if f.ended_inference is None}
        for listener in self._listeners:
            for key in before.keys() - self._lasting.keys():
                listener(before[key], False)
            for key in self._lasting.keys() - before.keys():
                listener(self._lasting[key], True)

    def _explain(self, network: NetworkHistory) -> tuple[int, list[Finding]]:
        known = self._explained.get(network.name)
        inferences = network.statistics.inferences
        return known if known and known[0] == inferences else (inferences, explain(network))

    def _costs_ns(self) -> dict[Labels, float]:
        costs: dict[Labels, float] = {}
        for finding in self._lasting.values():
            costs[_labels(finding)] = costs.get(_labels(finding), 0) + max(finding.delta_ns, 0)
        return costs


def _labels(finding: Finding) -> Labels:
    return finding.service, finding.network, str(finding.cause), finding.layer or ""


def _is_running(network: NetworkHistory) -> bool:
    samples = network.calls
    if not len(samples):
        return False
    latest = int(samples.column("position").argmax())
    silent_ns = time.time_ns() - int(samples.column("time_ns")[latest])
    return not samples.source_at(latest).wall_clock or silent_ns < SILENT_NS
