"""A collector's own dashboard: the report as a live page, and the JSON that commands read."""

import json
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ...analysis.explain_json import explanation, found_inferences
from ...analysis.history import samples_json
from ...analysis.history.sink import History, Snapshot
from ...analysis.history.time_range import TimeRange
from ...analysis.history.timelines import InferenceQuery
from ...analysis.top import Activity
from ...pipe.model import Batch
from .document import document
from .page import PageData, render_html

if TYPE_CHECKING:
    from ..server import Route

REUSE_FACTOR = 4
"""An answer is reused for this many times as long as it took, so that viewers cannot swamp us."""

_Query = Mapping[str, str]
_View = TypeVar("_View")


class LiveViews:
    """A sink that keeps a history, and serves it as the collector's HTTP routes."""

    symbolic_plans = True

    def __init__(self, history: History | None = None) -> None:
        self._history, self._activity = history or History(), Activity()
        self._report = ThrottledView(self._history, document)
        self._explanation = ThrottledView(self._history, explanation)
        self._samples = ThrottledView(self._history, _samples)
        self._page_data = ThrottledView(self._history, PageData)
        self._started_unix_ms = time.time_ns() // 1_000_000
        self._connected: set[str] = set()

    def write(self, batch: Batch) -> None:
        self._history.write(batch)
        self._activity.write(batch)
        (self._connected.discard if batch.last else self._connected.add)(batch.process.runtime_id)

    def close(self) -> None:
        """Do nothing: the pages stay readable."""

    def forget_stale_views(self) -> None:
        """Free the answers that will not be given again. Each may hold a copy of the history."""
        for view in self._report, self._explanation, self._samples, self._page_data:
            view.forget_if_stale()

    def routes(self) -> dict[str, "Route"]:
        return {
            "/": self._page,
            "/page.json": self._renewal,
            "/report.json": lambda _: _json(self._report.get()),
            "/explain.json": self._explain,
            "/profile.json": lambda _: _json(self._samples.get()),
            "/top.json": lambda query: _json(self._activity.read(query.get("open"))),
        }

    def _page(self, _: _Query) -> tuple[str, bytes]:
        return "text/html; charset=utf-8", render_html(self._live_data(None), "Collector")

    def _renewal(self, query: _Query) -> tuple[str, bytes]:
        """The data of one `network` for the `live` page, or else of all, for a file."""
        if "live" in query:
            return _json(self._live_data(query.get("network")))
        return _json(self._page_data.get().whole())

    def _live_data(self, network: str | None) -> dict[str, Any]:
        collector = {"started_unix_ms": self._started_unix_ms, "connected": bool(self._connected)}
        return self._page_data.get().of_one(network) | {"collector": collector}

    def _explain(self, query: _Query) -> tuple[str, bytes]:
        span = TimeRange.parse(query.get("since"), query.get("until"))
        if span:
            answer = explanation(self._history.snapshot().during(span))
        else:
            answer = self._explanation.get()
        if "trace" in query:
            snapshot = self._history.snapshot(InferenceQuery.parse(query["trace"]))
            answer = answer | {"inferences": found_inferences(snapshot)}
        return _json(answer)


class ThrottledView(Generic[_View]):
    """A view of the history that is cached, to bound the processor time spent on computing it."""

    def __init__(self, history: History, view: Callable[[Snapshot], _View]) -> None:
        self._history, self._view = history, view
        self._lock = threading.Lock()
        self._answer: _View | None = None
        self._stale_at = 0.0

    def get(self) -> _View:
        with self._lock:
            if (answer := self._answer) is None or time.monotonic() >= self._stale_at:
                began = time.thread_time()
                answer = self._view(self._history.snapshot())
                self._stale_at = time.monotonic() + REUSE_FACTOR * (time.thread_time() - began)
                self._answer = answer
            return answer

    def forget_if_stale(self) -> None:
        if time.monotonic() >= self._stale_at:
            self._answer = None


def _samples(snapshot: Snapshot) -> dict[str, Any]:
    return {"samples": {n.name: samples_json.to_json(n.calls) for n in snapshot.networks}}


def _json(value: dict[str, Any]) -> tuple[str, bytes]:
    return "application/json", json.dumps(value, separators=(",", ":")).encode()
