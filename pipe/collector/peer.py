"""One accepted connection: its socket, its handshake deadline and its protocol state."""

import select
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from ...errors import ProtocolError
from ..model import Batch
from ..transport.sockets import receive, send
from .conversation import Conversation

READ_BYTES = 1 << 20
RECEIVE_BYTES = 120 << 10
"""Below the size from which the allocator maps fresh pages for each call."""
HANDSHAKE_TIMEOUT_S = 10.0


class Peer:
    """Moves bytes between one runtime's socket and its `Conversation`."""

    def __init__(self, connection: socket.socket, where: str, conversation: Conversation) -> None:
        self.socket, self.conversation = connection, conversation
        self.bytes_received = 0
        self.hung_up = False
        self.refused = False
        """The peer is not allowed. Its bytes are discarded, since closing would abort Arm NN."""
        self._where = where
        self._deadline = time.monotonic() + HANDSHAKE_TIMEOUT_S

    def __str__(self) -> str:
        process = self.conversation.process
        return (
            f"{f'{process.name!r} (pid {process.pid})' if process else 'a peer'} on {self._where}"
        )

    @property
    def handshake_timed_out(self) -> bool:
        silent = self.conversation.process is None and not self.refused
        return silent and time.monotonic() > self._deadline

    def read(self) -> Iterator[Batch]:
        """Read about READ_BYTES at most, yield the batches, and send any replies.

        The TLS handshake happens within these reads.
        """
        pieces, size = [], 0
        while size < READ_BYTES and (data := receive(self.socket, RECEIVE_BYTES)):
            pieces.append(data)
            size += len(data)
        self.hung_up = data == b""
        if size and not self.refused:
            self.bytes_received += size
            yield from self.conversation.feed(b"".join(pieces))
            self.send_replies()

    def send_replies(self) -> None:
        replies, self.conversation.replies = self.conversation.replies, b""
        with suppress(ConnectionError, ssl.SSLEOFError):  # it has gone, but what it sent is good
            if replies and send(self.socket, replies) < len(replies):
                raise ProtocolError("it does not read its commands")


def drain_until_closed(connections: list[socket.socket]) -> threading.Thread:
    """Start a thread that discards what these peers send, until they close or this process ends.

    Closing our end first would abort Arm NN.
    """

    def discard() -> None:
        poller, waiting = select.poll(), {each.fileno(): each for each in connections}
        for descriptor in waiting:
            poller.register(descriptor, select.POLLIN)
        while waiting:
            for descriptor, _ in poller.poll():
                with suppress(OSError):
                    if receive(waiting[descriptor], RECEIVE_BYTES) != b"":
                        continue
                poller.unregister(descriptor)
                waiting.pop(descriptor).close()

    thread = threading.Thread(target=discard, name="layertap-outlast", daemon=True)
    thread.start()
    return thread
