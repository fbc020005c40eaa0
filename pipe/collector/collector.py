"""The collector: one thread that accepts peers, reads them in turn and feeds the sinks."""

import logging
import selectors
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from ...errors import ConfigurationError, ProtocolError
from ..arguments import check_paths, check_sizes, require
from ..capture import CaptureFolder
from ..sink import Sink, check_sinks
from ..transport import Tls, Trust, parse_addresses
from ..transport.address import PathName
from ..transport.sockets import Listener, WakeupSocket, tune_tcp
from ..wire.decoder import SCANNER_THRESHOLD_BYTES, Scanner
from .armnn_governor import RISKS, ArmNNMode
from .conversation import Conversation
from .fan_out import FanOut
from .health import Health, RateLimitedWarnings
from .peer import Peer, drain_until_closed

log = logging.getLogger(__name__)

FINAL_READ_TIMEOUT_S = 2.0
ARMNN_TICK_S = 0.05


class Collector:
    """Listens for processes on layertap or Arm NN, and gives their batches to `sinks`.

    `record` is a folder of captures, kept under `record_bytes`. `allow_users` admits others than
    this user and root to Unix sockets. Peers past `max_clients` wait in the kernel's queue.
    `armnn` is what programs on Arm NN are asked for: "auto", "timeline" or "counters".
    """

    def __init__(
        self,
        addresses: PathName | Sequence[PathName] = "default",
        sinks: Sequence[Sink] = (),
        *,
        record: PathName | None = None,
        record_bytes: int = 1 << 30,
        allow_users: Iterable[str | int] = (),
        tls: Tls | None = None,
        insecure: bool = False,
        max_clients: int = 512,
        armnn: str = "auto",
    ) -> None:
        self._addresses_to_bind = parse_addresses(addresses)
        if not self._addresses_to_bind:
            raise ConfigurationError("a collector needs an address")
        check_sinks(sinks)
        check_paths(record=record)
        check_sizes(record_bytes=record_bytes, max_clients=max_clients)
        self._trust = Trust(self._addresses_to_bind, allow_users, tls, insecure, server=True)
        self._record, self._record_bytes = record, int(record_bytes)
        require(armnn in tuple(ArmNNMode), "armnn", "auto, timeline or counters", armnn)
        self._max_clients, self._armnn = max_clients, ArmNNMode(armnn)
        self._fan_out = FanOut(sinks)
        self._listeners: list[Listener] = []
        self._peers: dict[Peer, None] = {}
        self._accepted = self._refused = self._cut_off = self._bytes = self._unfinished = 0
        self._accepting = self._closing = self._scanner_requested = False
        self._accept_after = 0.0
        self._warn = RateLimitedWarnings()
        self._scanner: Scanner | None = None
        self._thread = threading.Thread(target=self._run, name="layertap-collector", daemon=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def addresses(self) -> list[str]:
        """The addresses as bound, with the port that the system chose for port 0."""
        return [listener.text for listener in self._listeners]

    def health(self) -> Health:
        counts = len(self._peers), self._accepted, self._refused, self._cut_off, self._bytes
        fan_out = self._fan_out
        totals = fan_out.inferences, fan_out.deduplicator.replayed, fan_out.sink_errors
        return Health(
            *counts, *totals, self._unfinished, fan_out.unrecorded, fan_out.recording_error
        )

    def start(self) -> Self:
        """Bind the addresses and start serving. If one cannot be bound, none is."""
        if self._listeners or self._closing:
            return self
        with ExitStack() as on_failure:
            listeners = []
            for address in self._addresses_to_bind:
                listeners.append(Listener(address, self._trust))
                on_failure.callback(listeners[-1].close)
            if self._record is not None:
                folder = Path(self._record).expanduser().absolute()
                self._fan_out.sinks.insert(0, CaptureFolder(folder, self._record_bytes))
            on_failure.pop_all()
        self._listeners, self._wakeup = listeners, WakeupSocket()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wakeup.socket, selectors.EVENT_READ)
        self._thread.start()
        if "gatord" in self.addresses:
            log.warning("%s. Stopping this collector aborts Arm NN up to 21.08", RISKS[self._armnn])
        return self

    def close(self) -> None:
        """Deliver what has arrived, then close the sinks.

        Programs on Arm NN stay connected while this process lives; what they send is discarded.
        """
        closed, self._closing = self._closing, True
        if self._listeners and self._thread is not threading.current_thread():
            self._wakeup.wake()
            self._thread.join()
        elif not (closed or self._listeners):
            self._fan_out.close()

    def _run(self) -> None:
        try:
            while not self._closing:
                self._update_accepting()
                armnn = [peer for peer in self._peers if peer.conversation.is_armnn]
                for key, _ in self._selector.select(ARMNN_TICK_S if armnn else 1):
                    if isinstance(key.data, Peer):
                        self._read(key.data)
                    elif isinstance(key.data, Listener):
                        self._accept(key.data)
                    else:  # a forked child's `close` wakes this thread too
                        self._wakeup.clear()
                for peer in armnn:
                    with suppress(OSError, ProtocolError):  # the next read finds what is wrong
                        peer.conversation.queue_replies()
                        peer.send_replies()
                for peer in [peer for peer in self._peers if peer.handshake_timed_out]:
                    self._read(peer)  # its metadata may be waiting, unread
                    if peer in self._peers and peer.handshake_timed_out:
                        self._disconnect(peer, "it never introduced itself")
        finally:
            self._shut_down()

    def _update_accepting(self) -> None:
        """Stop accepting while the collector is full, and resume when there is room.

        Accepting a peer only to close it would abort Arm NN.
        """
        room = len(self._peers) < self._max_clients and time.monotonic() >= self._accept_after
        if room != self._accepting:
            self._accepting = room
            for listener in self._listeners:
                if room:
                    self._selector.register(listener.socket, selectors.EVENT_READ, listener)
                else:
                    self._selector.unregister(listener.socket)
            if len(self._peers) >= self._max_clients:
                self._warn(f"{self._max_clients} clients are the limit: any more must wait")

    def _accept(self, listener: Listener) -> None:
        if len(self._peers) >= self._max_clients:
            return
        try:
            connection, _ = listener.socket.accept()
            connection.setblocking(False)
            if listener.address.tcp is not None:
                tune_tcp(connection)
                if (context := self._trust.context) is not None:
                    connection = context.wrap_socket(
                        connection, server_side=True, do_handshake_on_connect=False
                    )
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # out of descriptors, which may pass
            self._warn(f"cannot accept on {listener.text}: {error}")
            self._accept_after = time.monotonic() + 1
            return
        peer = Peer(connection, listener.text, Conversation(listener.address.is_local, self._armnn))
        try:
            self._trust.check(connection)
            self._accepted += 1
        except OSError as error:
            self._warn(f"refused {peer}: {error}")
            self._refused += 1
            # Arm NN knows only abstract addresses. There, ignore a refused peer: closing aborts it.
            peer.refused = True
            if listener.address.abstract is None or sum(p.refused for p in self._peers) >= 32:
                connection.close()
                return
        self._peers[peer] = None
        self._selector.register(connection, selectors.EVENT_READ, peer)

    def _read(self, peer: Peer) -> bool:
        """Read a peer once and deliver its batches. Returns whether there may be more."""
        before = peer.bytes_received
        try:
            for batch in peer.read():
                self._fan_out.deliver(peer, batch)
        except (ProtocolError, OSError) as error:
            self._disconnect(peer, error)
        except Exception as error:
            log.debug("a peer's stream could not be decoded", exc_info=True)
            self._disconnect(peer, f"near byte {peer.conversation.decoder.offset}: {error!r}")
        else:
            if peer.hung_up:
                if peer.conversation.lacks_end and not self._closing:
                    self._unfinished += 1
                    self._warn(f"{peer} went without its end: its last inferences may be missing")
                self._remove_peer(peer).close()
            elif peer.bytes_received > SCANNER_THRESHOLD_BYTES:
                self._attach_scanner(peer)
        self._bytes += peer.bytes_received - before
        return peer in self._peers and peer.bytes_received > before

    def _disconnect(self, peer: Peer, cause: object) -> None:
        """Close a peer that failed or broke the protocol, and log and count that."""
        self._warn(f"cut off {peer}: {cause}")
        self._cut_off += 1
        self._remove_peer(peer).close()

    def _remove_peer(self, peer: Peer) -> socket.socket:
        """Deliver a peer's final batch and stop polling it. Returns its socket, still open."""
        try:
            for batch in peer.conversation.finish(peer.hung_up):
                self._fan_out.deliver(peer, batch)
        except Exception:
            log.exception("the end of the stream of %s could not be decoded", peer)
        self._selector.unregister(peer.socket)
        del self._peers[peer]
        return peer.socket

    def _attach_scanner(self, peer: Peer) -> None:
        """Give a busy peer's decoder the compiled scanner, once that has loaded.

        Loading numba takes seconds, for which Arm NN would not wait, so another thread does it.
        """

        def load() -> None:
            from ..wire.armnn.timeline import scanner

            scanner.prepare()
            self._scanner = scanner.scan

        peer.conversation.decoder.scanner = self._scanner
        if not (self._scanner_requested or peer.conversation.decoder.is_compact):
            self._scanner_requested = True
            threading.Thread(target=load, name="layertap-scanner", daemon=True).start()

    def _shut_down(self) -> None:
        """Stop listening, read what peers have already sent, then close them and the sinks."""
        for listener in self._listeners:
            listener.close()
        for peer in self._peers:
            with suppress(OSError, ProtocolError):
                if peer.conversation.is_armnn:
                    peer.conversation.stop_streaming()
                    peer.send_replies()
                elif peer.conversation.process and peer.socket.family == socket.AF_UNIX:
                    peer.socket.shutdown(socket.SHUT_RD)  # so all that it counts as written is read
        deadline, unread = time.monotonic() + FINAL_READ_TIMEOUT_S, list(self._peers)
        while unread and time.monotonic() < deadline:
            unread = [peer for peer in unread if self._read(peer)]
        keep_open = []
        for peer in list(self._peers):
            if peer.conversation.is_armnn or peer.refused:
                log.warning("%s is still running, and Arm NN aborts when this process ends", peer)
                keep_open.append(self._remove_peer(peer))
            else:
                self._remove_peer(peer).close()
        if keep_open:
            drain_until_closed(keep_open)
        self._selector.close()
        self._wakeup.close()
        self._fan_out.close()
