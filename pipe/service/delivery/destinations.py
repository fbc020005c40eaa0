"""Everything that one service delivers to: sinks, files and profilers."""

import os
import time
from pathlib import Path

from ...capture.writer import CaptureFile, sibling
from ...interfaces import Sink, close_sink
from ...transport import Trust
from ..options import ProfilingOptions, addresses_of
from .connection import PATIENCE_S, Connection
from .destination_queue import Accounting, Outbox
from .protocol_state import Origin
from .raw_capture import Copies, FileOnly
from .sink_feed import SinkFeed

CLOSE_TIMEOUT_S = 30.0


class Destinations:
    """Each has its own queue and thread, so that none can hold up another."""

    def __init__(self, options: ProfilingOptions) -> None:
        self.sinks = list(options.sinks)
        self.connections: list[Connection] = []
        self._feeds: list[SinkFeed] = []
        self._options, self._addresses = options, addresses_of(options)
        trusted = options.allow_users, options.tls, options.insecure
        self._trust = Trust(self._addresses, *trusted, server=False)
        self._record, *self._copy_paths = (
            None if path is None else Path(path).expanduser().absolute()
            for path in (options.record, options.outgoing_capture, options.incoming_capture)
        )
        self._copies = Copies()
        self._origin: Origin | None = None

    @property
    def exports(self) -> bool:
        """Whether anything that is recorded would outlive this process."""
        return bool(self.connections or self._copy_paths[0] or any(map(_exports, self.sinks)))

    def open_files(self) -> None:
        """Before anything runs, so that a bad path is an error to the caller."""
        self._copies = Copies(*self._copy_paths)
        if self._record is not None:
            self.sinks.append(CaptureFile(self._record))

    def start(self, origin: Origin) -> None:
        self._origin, self._feeds, self.connections = origin, [], []
        for sink in self.sinks:
            self.feed(sink)
        if self._copy_paths[0] is not None and not self._addresses:
            self.feed(FileOnly(self._copies, origin.counters), "outgoing_capture")
        for index, address in enumerate(self._addresses):
            outbox, copies = self._outbox(past=True), Copies() if index else self._copies
            origin.pump.add(outbox)
            self.connections.append(Connection(origin, outbox, address, self._trust, copies))
        origin.pump.start()
        for connection in self.connections:
            connection.start()

    def feed(self, sink: Sink, name: str = "") -> None:
        """Call this before the pump starts, or on its thread."""
        assert self._origin is not None
        if isinstance(sink, CaptureFile) and sink.path == self._record:
            name = "record"
        outbox = self._outbox(past=False)
        outbox.subscribe()
        feed = SinkFeed(name or f"sink {len(self._feeds)} ({type(sink).__name__})", sink, outbox)
        feed.start()
        self._feeds.append(feed)
        self._origin.pump.add(outbox, prompt=_exports(sink))

    def wake(self) -> None:
        for connection in self.connections:
            connection.wake()

    def accounting(self, unrecorded: int) -> dict[str, Accounting]:
        everyone: list[Connection | SinkFeed] = [*self.connections, *self._feeds]
        return {each.name: each.outbox.accounting(unrecorded) for each in everyone}

    def leave_to_parent(self) -> None:
        """In a forked child: let go of the parent's sockets and files."""
        for connection in self.connections:
            connection.release()
        self._copies.close()
        self._copies = Copies(*(path and sibling(path, os.getpid()) for path in self._copy_paths))

    def close(self) -> None:
        if self._origin is None:
            for sink in self.sinks:
                close_sink(sink)
            return
        start = time.monotonic()
        for connection in self.connections:
            connection.last_call()
        for connection in self.connections:
            connection.await_answer(start + PATIENCE_S)
        self._origin.pump.stop(CLOSE_TIMEOUT_S)
        for connection in self.connections:
            connection.stop()
        for feed in self._feeds:
            feed.join(start + CLOSE_TIMEOUT_S - time.monotonic())
        for connection in self.connections:
            connection.join(start + CLOSE_TIMEOUT_S - time.monotonic())
        self._copies.close()

    def _outbox(self, past: bool) -> Outbox:
        assert self._origin is not None
        return Outbox(self._origin.process, self._options.ring_bytes, self._origin.inherited, past)


def _exports(sink: Sink) -> bool:
    """A runtime's own statistics say no: they stay in the process, and flush before a reading."""
    return getattr(sink, "exports", True)
