"""Everything that one service delivers to: sinks, files and profilers."""

import logging
import os
import time
from pathlib import Path

from ....errors import CaptureError
from ...capture.writer import CaptureFile, new_capture_in, sibling
from ...sink import Sink, close_sink
from ...transport import Trust
from ..options import ProfilingOptions, addresses_of
from .connection import Connection
from .destination_queue import Accounting, DestinationQueue
from .protocol_state import ServiceParts
from .raw_capture import FileOnlySink, RawCapture
from .sink_feed import SinkFeed

log = logging.getLogger(__name__)

CLOSE_TIMEOUT_S = 30.0
OUTPUT_VARIABLE = "LAYERTAP_OUTPUT"
"""Names a folder in which every service writes a capture of its own. `layertap record` sets it."""


class Destinations:
    """Opens, starts and closes a service's destinations.

    Each has its own queue and thread, so that none can hold up another.
    """

    def __init__(self, options: ProfilingOptions) -> None:
        self.sinks = list(options.sinks)
        self.connections: list[Connection] = []
        self._feeds: list[SinkFeed] = []
        self._options, self._addresses = options, addresses_of(options)
        trusted = options.allow_users, options.tls, options.insecure
        self._trust = Trust(self._addresses, *trusted, server=False)
        self._record, *self._raw_capture_paths = (
            None if path is None else Path(path).expanduser().absolute()
            for path in (options.record, options.outgoing_capture, options.incoming_capture)
        )
        self._raw_capture = RawCapture()
        self._parts: ServiceParts | None = None

    @property
    def exports(self) -> bool:
        """Whether anything that is recorded would outlive this process."""
        return bool(
            self.connections or self._raw_capture_paths[0] or any(map(_exports, self.sinks))
        )

    def open_files(self) -> None:
        """Open the capture files.

        It is done at the start, so that a bad path raises to the caller.
        """
        self._raw_capture = RawCapture(*self._raw_capture_paths)
        if self._record is not None:
            self.sinks.append(CaptureFile(self._record))
        if folder := os.environ.get(OUTPUT_VARIABLE):
            try:
                self.sinks.append(new_capture_in(Path(folder)))
            except CaptureError as error:  # the program did not ask for it, so it must not fail
                log.warning("%s: %s", OUTPUT_VARIABLE, error)

    def start(self, parts: ServiceParts) -> None:
        """Give each destination a queue and a thread, and start the pump."""
        self._parts, self._feeds, self.connections = parts, [], []
        for sink in self.sinks:
            self.add_feed(sink)
        if self._raw_capture_paths[0] is not None and not self._addresses:
            self.add_feed(FileOnlySink(self._raw_capture, parts.counters), "outgoing_capture")
        for index, address in enumerate(self._addresses):
            queue, raw_capture = (
                self._new_queue(keep_backlog=True),
                RawCapture() if index else self._raw_capture,
            )
            parts.pump.add(queue)
            self.connections.append(Connection(parts, queue, address, self._trust, raw_capture))
        parts.pump.start()
        for connection in self.connections:
            connection.start()

    def add_feed(self, sink: Sink, name: str = "") -> None:
        """Start feeding a sink. Call this before the pump starts, or on its thread."""
        assert self._parts is not None
        if isinstance(sink, CaptureFile) and sink.path == self._record:
            name = "record"
        queue = self._new_queue(keep_backlog=False)
        queue.subscribe()
        feed = SinkFeed(name or f"sink {len(self._feeds)} ({type(sink).__name__})", sink, queue)
        feed.start()
        self._feeds.append(feed)
        self._parts.pump.add(queue, low_latency=_exports(sink))

    def wake(self) -> None:
        for connection in self.connections:
            connection.wake()

    def accounting(self, unrecorded: int) -> dict[str, Accounting]:
        return {each.name: each.queue.accounting(unrecorded) for each in self._all()}

    def wait_until_sent(self, deadline: float) -> bool:
        """Wait for every batch that is queued now. False if the deadline passes first."""
        return all(each.queue.wait_until_sent(deadline - time.monotonic()) for each in self._all())

    def reset_after_fork(self) -> None:
        """In a forked child, close the parent's sockets and open raw captures of its own."""
        for connection in self.connections:
            connection.close_descriptors()
        self._raw_capture.close()
        self._raw_capture = RawCapture(
            *(path and sibling(path, os.getpid()) for path in self._raw_capture_paths)
        )

    def close(self) -> None:
        """Deliver what is left and stop every thread, giving up on those that take too long."""
        if self._parts is None:
            for sink in self.sinks:
                close_sink(sink)
            return
        start = time.monotonic()
        for connection in self.connections:
            connection.request_final_attempt()
        for connection in self.connections:
            connection.wait_for_handshake(start)
        self._parts.pump.stop(CLOSE_TIMEOUT_S)
        for connection in self.connections:
            connection.stop()
        for feed in self._feeds:
            feed.join(start + CLOSE_TIMEOUT_S - time.monotonic())
        for connection in self.connections:
            connection.join(start + CLOSE_TIMEOUT_S - time.monotonic())
            if connection.queue.accounting(0).run:
                connection.warn_if_never_answered()
        self._raw_capture.close()

    def _all(self) -> list[Connection | SinkFeed]:
        return [*self.connections, *self._feeds]

    def _new_queue(self, keep_backlog: bool) -> DestinationQueue:
        assert self._parts is not None
        return DestinationQueue(
            self._parts.process,
            self._options.ring_bytes,
            self._parts.inherited_totals,
            keep_backlog,
        )


def _exports(sink: Sink) -> bool:
    """Whether a sink sends telemetry out of the process.

    A runtime's own statistics do not, and they flush before they are read.
    """
    return getattr(sink, "exports", True)
