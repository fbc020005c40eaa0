"""The thread that keeps one address connected."""

import logging
import select
import socket
import ssl
import threading
import time

from ....errors import ProtocolError
from ...model import now_ns
from ...transport import Address, Trust, sockets
from ...wire.packets import Piece
from ..counters import CounterReader
from .destination_queue import DestinationQueue
from .protocol_state import ProtocolState, ServiceParts
from .raw_capture import RawCapture

log = logging.getLogger(__name__)

RETRY_S = 0.25
PATIENCE_S = 2.0
"""While closing, a profiler that takes nothing for this long is given up."""


class Connection:
    """It retries for as long as the service runs, and nothing waits for it."""

    def __init__(
        self,
        parts: ServiceParts,
        queue: DestinationQueue,
        address: Address,
        trust: Trust,
        raw_capture: RawCapture,
    ) -> None:
        self.name, self.queue = address.text, queue
        self.ready = False
        """A profiler takes timings."""
        self._parts, self._address, self._trust, self._raw_capture = (
            parts,
            address,
            trust,
            raw_capture,
        )
        self._reader = CounterReader(parts.inherited)
        self._bell = sockets.Doorbell()
        self._socket: socket.socket | None = None
        self._leaving = self._stopping = False
        self._settled = threading.Event()
        self._complaint = ""
        self._thread = threading.Thread(target=self._run, name="layertap-connection", daemon=True)
        queue.notify = self.wake = self._bell.ring

    def start(self) -> None:
        self._thread.start()

    def last_call(self) -> None:
        """Try the address once more: a short-lived process may not have been answered yet."""
        self._leaving = True
        self.wake()

    def await_answer(self, deadline: float) -> None:
        self._settled.wait(max(deadline - time.monotonic(), 0))

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def join(self, timeout_s: float) -> None:
        self._thread.join(max(timeout_s, 0))

    def release(self) -> None:
        """Close descriptors with no goodbye, as a forked child must: the parent still uses them."""
        if self._socket is not None:
            self._socket.close()
        self._bell.close()
        self._raw_capture.close()

    def _run(self) -> None:
        try:
            self._keep_connected()
        finally:
            self._settled.set()
            self.release()

    def _keep_connected(self) -> None:
        while not self._stopping:
            leaving = self._leaving
            try:
                self._socket = sockets.connect(self._address, self._trust)
                self._serve(self._socket)
            except (PermissionError, ssl.SSLError, ProtocolError, socket.gaierror) as error:
                self._complain(error)
            except OSError as error:
                log.debug("%s: %s", self.name, error)
            except Exception as error:
                log.debug("the connection failed", exc_info=True)
                self._complain(error)
            if leaving:
                return
            if not self._leaving:
                self._wait(RETRY_S)

    def _complain(self, error: Exception) -> None:
        if str(error) != self._complaint:
            log.warning("cannot profile to %s: %s", self.name, error)
        self._complaint = str(error)

    def _wait(self, timeout_s: float | None, events: int = 0) -> bool:
        """Until rung, or until the socket is ready. Returns whether the socket was."""
        poller = select.poll()
        poller.register(self._bell.socket, select.POLLIN)
        if events and self._socket is not None:
            poller.register(self._socket, events)
        ready = dict(poller.poll(None if timeout_s is None else max(timeout_s, 0) * 1000))
        if ready.pop(self._bell.socket.fileno(), 0):
            self._bell.answer()
        return bool(ready)

    def _serve(self, connection: socket.socket) -> None:
        self._raw_capture.begin()
        state = ProtocolState(self._parts, self.queue, self._reader)
        sender = _Sender(connection, state, self._raw_capture)
        try:
            while not self._stopping:
                due_ns = state.tick(now_ns())
                events = select.POLLIN if state.wants_commands else 0
                events |= 0 if sender.send() else select.POLLOUT
                timeout_s = None if due_ns is None else (due_ns - now_ns()) / 1e9
                if self._wait(timeout_s, events or select.POLLOUT) and events & select.POLLIN:
                    if (data := sockets.receive(connection, 4096)) == b"":
                        return
                    self._hear(state, data or b"")
            state.say_goodbye(now_ns())
            while not sender.send() and time.monotonic() < sender.progress_at + PATIENCE_S:
                self._wait(PATIENCE_S / 8, select.POLLOUT)
        finally:
            self.ready = False
            self._settled.clear()
            stalled = sender.give_up()
            state.end()
            sockets.part(connection, PATIENCE_S if self._stopping and not stalled else 0)

    def _hear(self, state: ProtocolState, data: bytes) -> None:
        self._raw_capture.add(data, incoming=True)
        state.receive(data)
        self.ready = state.timeline_on
        if state.acknowledged:
            self._complaint = ""
            self._settled.set()


class _Sender:
    """Moves the protocol's pieces into a socket that may take any part of one."""

    def __init__(
        self, connection: socket.socket, state: ProtocolState, raw_capture: RawCapture
    ) -> None:
        self.progress_at = time.monotonic()
        self._connection, self._state, self._raw_capture = connection, state, raw_capture
        self._piece: Piece | None = None
        self._sent = 0

    def send(self) -> bool:
        """Returns whether all is sent. It stops after a few pieces, so that commands are heard."""
        for _ in range(8):
            if self._piece is None:
                self._piece, self._sent = self._state.next_piece(), 0
                if self._piece is None:
                    return True
                self.progress_at = time.monotonic()
            rest = memoryview(self._piece.data)[self._sent :]
            if not (size := sockets.send(self._connection, rest)):
                break
            self._raw_capture.add(rest[:size])
            self._sent, self.progress_at = self._sent + size, time.monotonic()
            if size == len(rest):
                self._state.sent(self._piece, self._sent)
                self._piece = None
        return False

    def give_up(self) -> bool:
        """Returns whether a piece was left unfinished."""
        if self._piece is not None:
            self._state.sent(self._piece, self._sent)
        return self._piece is not None
