"""The thread that keeps one address connected."""

import logging
import select
import socket
import ssl
import threading
import time

from ....errors import ProtocolError
from ...model import now_ns
from ...threads import BackgroundThread
from ...transport import Address, Trust, sockets
from ...transport.patience import patience_with
from ...wire.packets import Piece
from ..counters import CounterReader
from .destination_queue import DestinationQueue
from .protocol_state import ProtocolState, ServiceParts
from .raw_capture import RawCapture

log = logging.getLogger(__name__)

RETRY_S = 0.25
SHUTDOWN_TIMEOUT_S = 2.0
"""How long closing waits for a profiler that does not answer, or does not read."""
WARN_AFTER_S = 10.0
"""A collector may start a little later than the process."""


class Connection:
    """Connects to one profiler and sends it a queue's batches, on a thread of its own.

    It reconnects for as long as the service runs, and no inference waits for it.
    """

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
        self._reader = CounterReader(parts.inherited_totals)
        self._wakeup = sockets.WakeupSocket()
        self._socket: socket.socket | None = None
        self._final_attempt = self._stopping = False
        self._handshake_over = threading.Event()
        self._last_warning = ""
        self._patience = patience_with(address.text)
        self._warn_at = time.monotonic() + WARN_AFTER_S
        self._problem = "it has not replied"
        self._thread = BackgroundThread(self._run, "layertap-connection")
        queue.notify = self.wake = self._wakeup.wake

    def start(self) -> None:
        self._thread.start()

    def request_final_attempt(self) -> None:
        """Try the address once more, then stop retrying.

        A short-lived process may not have been acknowledged yet.
        """
        self._final_attempt = True
        self.wake()

    def wait_for_handshake(self, since: float) -> None:
        """Wait until the profiler has acknowledged, or the final attempt has failed."""
        deadline = since + self._patience.limit(SHUTDOWN_TIMEOUT_S)
        if not self._handshake_over.wait(max(deadline - time.monotonic(), 0)):
            self._patience.note_timeout()

    def warn_if_never_answered(self) -> None:
        """Say that no profiler has answered at this address, once for the whole process."""
        if not (self._patience.has_answered or self._patience.has_warned):
            self._patience.has_warned = True
            log.warning("no profiler answers at %s: %s", self.name, self._problem)

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def join(self, timeout_s: float) -> None:
        """Wait for the thread, unless it is only dialling a profiler that has been silent."""
        if self._socket is not None or not self._patience.is_spent:
            self._thread.join(max(timeout_s, 0))

    def close_descriptors(self) -> None:
        """Close the descriptors with no shutdown: in a forked child, the parent still uses them."""
        if self._socket is not None:
            self._socket.close()
        self._wakeup.close()
        self._raw_capture.close()

    def _run(self) -> None:
        try:
            self._keep_connected()
        finally:
            self._handshake_over.set()
            self.close_descriptors()

    def _keep_connected(self) -> None:
        while not self._stopping:
            final_attempt = self._final_attempt
            try:
                self._socket = sockets.connect(self._address, self._trust)
                self._serve(self._socket)
            except (PermissionError, ssl.SSLError, ProtocolError, socket.gaierror) as error:
                self._warn_once(error)
            except OSError as error:
                self._problem = error.strerror or str(error)
            except Exception as error:
                log.debug("the connection failed", exc_info=True)
                self._warn_once(error)
            self._socket = None
            if final_attempt:
                return
            self._warn_if_due()
            if not self._final_attempt:
                self._wait(RETRY_S)

    def _warn_once(self, error: Exception) -> None:
        if str(error) != self._last_warning:
            log.warning("cannot profile to %s: %s", self.name, error)
        self._last_warning, self._patience.has_warned = str(error), True

    def _warn_if_due(self) -> None:
        if time.monotonic() >= self._warn_at:
            self.warn_if_never_answered()

    def _wait(self, timeout_s: float | None, events: int = 0) -> bool:
        """Wait for a wakeup, or for `events` on the socket. Returns whether the socket is ready."""
        poller = select.poll()
        poller.register(self._wakeup.socket, select.POLLIN)
        if events and self._socket is not None:
            poller.register(self._socket, events)
        ready = dict(poller.poll(None if timeout_s is None else max(timeout_s, 0) * 1000))
        if ready.pop(self._wakeup.socket.fileno(), 0):
            self._wakeup.clear()
        return bool(ready)

    def _serve(self, connection: socket.socket) -> None:
        """Exchange packets and commands until either end closes."""
        self._raw_capture.start_connection()
        self._problem = "it has not replied"
        state = ProtocolState(self._parts, self.queue, self._reader)
        sender = _Sender(connection, state, self._raw_capture)
        try:
            while not self._stopping:
                due_ns = state.tick(now_ns())
                events = select.POLLIN if state.wants_commands else 0
                events |= 0 if sender.send() else select.POLLOUT
                timeout_s = None if due_ns is None else (due_ns - now_ns()) / 1e9
                if not state.acknowledged:
                    self._warn_if_due()
                if self._wait(timeout_s, events or select.POLLOUT) and events & select.POLLIN:
                    if (data := sockets.receive(connection, 4096)) == b"":
                        return
                    self._receive(state, data or b"")
            state.queue_final_counters(now_ns())
            self._send_the_rest(sender)
        finally:
            self.ready = False
            self._handshake_over.clear()
            stalled = sender.abort()
            state.end()
            linger_s = self._patience.limit(SHUTDOWN_TIMEOUT_S) * (self._stopping and not stalled)
            if not sockets.close_gracefully(connection, linger_s) and linger_s:
                self._patience.note_timeout()

    def _send_the_rest(self, sender: "_Sender") -> None:
        """Send what is queued, for as long as the profiler goes on reading."""
        while not sender.send():
            waited_s = time.monotonic() - sender.progress_at
            if sender.is_blocked and waited_s >= self._patience.limit(SHUTDOWN_TIMEOUT_S):
                self._patience.note_timeout()
                return
            self._wait(SHUTDOWN_TIMEOUT_S / 8, select.POLLOUT)

    def _receive(self, state: ProtocolState, data: bytes) -> None:
        self._raw_capture.add(data, incoming=True)
        state.receive(data)
        self.ready = state.timeline_on
        if state.acknowledged and data:
            self._last_warning = ""
            self._patience.note_answer()
            self._handshake_over.set()


class _Sender:
    """Writes the protocol's pieces to a non-blocking socket, resuming after partial writes."""

    def __init__(
        self, connection: socket.socket, state: ProtocolState, raw_capture: RawCapture
    ) -> None:
        self.progress_at = time.monotonic()
        self.is_blocked = False
        """The socket took nothing of the last write."""
        self._connection, self._state, self._raw_capture = connection, state, raw_capture
        self._piece: Piece | None = None
        self._sent = 0

    def send(self) -> bool:
        """Send up to eight pieces, so that commands are read in between. True if none is left."""
        for _ in range(8):
            if self._piece is None:
                self._piece, self._sent = self._state.next_piece(), 0
                if self._piece is None:
                    return True
                self.progress_at = time.monotonic()
            rest = memoryview(self._piece.data)[self._sent :]
            size = sockets.send(self._connection, rest)
            self.is_blocked = not size
            if not size:
                break
            self._raw_capture.add(rest[:size])
            self._sent, self.progress_at = self._sent + size, time.monotonic()
            if size == len(rest):
                self._state.sent(self._piece, self._sent)
                self._piece = None
        return False

    def abort(self) -> bool:
        """Account for a partly sent piece, and return whether there was one."""
        if self._piece is not None:
            self._state.sent(self._piece, self._sent)
        return self._piece is not None
