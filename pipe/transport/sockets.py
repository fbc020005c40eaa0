"""Opens, reads, writes and closes non-blocking sockets, with or without TLS."""

import errno
import fcntl
import os
import select
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ...errors import ConfigurationError
from .address import SUN_PATH_BYTES, Address
from .trust import Trust

CONNECT_TIMEOUT_S = 2.0
SEND_BUFFER_BYTES = 1 << 20
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def connect(address: Address, trust: Trust) -> socket.socket:
    """Connect to an address and check the peer. Returns a non-blocking socket."""
    with ExitStack() as on_failure:
        if address.tcp is not None:
            connection = socket.create_connection(address.tcp, CONNECT_TIMEOUT_S)
            on_failure.enter_context(connection)
            if connection.getsockname() == connection.getpeername():
                raise ConnectionRefusedError("nothing listens, and TCP joined the port to itself")
            tune_tcp(connection)
            if trust.context is not None:
                connection = trust.context.wrap_socket(connection, server_hostname=address.tcp[0])
        else:
            address.check_folder()
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(CONNECT_TIMEOUT_S)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
            with _unix_name(address) as name:
                connection.connect(name)
            trust.check(connection)
        connection.setblocking(False)
        on_failure.pop_all()
        return connection


def tune_tcp(connection: socket.socket) -> None:
    """Turn on TCP_NODELAY and keep-alive. The protocol itself cannot notice a dead machine."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 5}
    for option, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def receive(connection: socket.socket, most: int) -> bytes | None:
    """Read what is ready: None if nothing is, and b"" at the end of the stream.

    What TLS has already decrypted is read too, even past `most`, since polling would not report it.
    """
    try:
        data = connection.recv(most)
        while isinstance(connection, ssl.SSLSocket) and connection.pending():
            data += connection.recv(connection.pending())
    except _WOULD_BLOCK:
        return None
    except (ConnectionResetError, ssl.SSLEOFError):
        return b""
    return data


def send(connection: socket.socket, data: bytes | memoryview) -> int:
    """Send what the socket takes now, and return its size.

    It raises no SIGPIPE, even in an application that has restored the default action.
    """
    try:
        if isinstance(connection, ssl.SSLSocket):
            return connection.send(data[: 16 << 10])  # a record goes whole or not at all
        return connection.send(data, socket.MSG_NOSIGNAL)
    except _WOULD_BLOCK:
        return 0


def close_gracefully(connection: socket.socket, timeout_s: float) -> bool:
    """Shut down, discard what the peer still sends, and close. False if `timeout_s` ran out.

    Closing with bytes unread would send a reset, which ends gatord.
    """
    deadline = time.monotonic() + timeout_s
    with connection, suppress(OSError):
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        connection.shutdown(socket.SHUT_WR)
        while poller.poll(max(deadline - time.monotonic(), 0) * 1000):
            if receive(connection, 1 << 16) == b"" or time.monotonic() > deadline:
                break
        connection.shutdown(socket.SHUT_RD)
        while receive(connection, 1 << 16) and time.monotonic() < deadline + 1:
            pass
    return time.monotonic() < deadline


class Listener:
    """A listening socket. It replaces a socket file that a dead process left, never a live one."""

    def __init__(self, address: Address, trust: Trust) -> None:
        self.address, self.text = address, address.text
        self._inode: int | None = None
        try:
            self.socket = self._bind_tcp(*address.tcp) if address.tcp else self._bind_unix(trust)
        except OSError as error:
            taken = error.errno == errno.EADDRINUSE
            cause = "another program is listening there" if taken else error.strerror or error
            raise ConfigurationError(f"cannot listen on {address.text}: {cause}") from None
        self.socket.setblocking(False)

    def close(self) -> None:
        with self.socket, suppress(OSError):
            if (path := self.address.path) is not None and path.stat().st_ino == self._inode:
                path.unlink()

    def _bind_tcp(self, host: str, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        self.text = f"tcp://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        return listener

    def _bind_unix(self, trust: Trust) -> socket.socket:
        path = self.address.path
        with ExitStack() as on_failure, ExitStack() as held:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            if path is not None:
                shared = trust.others and self.address.text != "default"
                path.parent.mkdir(mode=0o755 if shared else 0o700, exist_ok=True)
                self.address.check_folder()
                folder = held.enter_context(_opened(path.parent, os.O_RDONLY))
                _lock(folder)
            name = held.enter_context(_unix_name(self.address))
            if path is not None and os.path.lexists(path):
                _remove_stale(path, name)
            listener.bind(name)
            if path is not None:
                path.chmod(0o666 if trust.others else 0o600)
                self._inode = path.stat().st_ino
            listener.listen(socket.SOMAXCONN)
            on_failure.pop_all()
            return listener


def _lock(folder: int) -> None:
    """Lock a socket's folder, so that two collectors that start together take turns.

    After a second it goes on without the lock, which another program may hold.
    """
    for _ in range(100):
        with suppress(OSError):
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.01)
    return None


def _remove_stale(path: Path, name: bytes) -> None:
    if not path.is_socket():
        raise FileExistsError("a file that is not a socket is in the way")
    with socket.socket(socket.AF_UNIX) as trial:
        trial.setblocking(False)
        if trial.connect_ex(name) == errno.ECONNREFUSED:
            path.unlink()


@contextmanager
def _opened(folder: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(folder, flags | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _unix_name(address: Address) -> Iterator[bytes]:
    """Yield the name to bind or connect to.

    A path that is too long for a socket address is reached through its folder's descriptor.
    """
    if address.path is None:
        yield address.abstract or b""
    elif len(bytes(address.path)) < SUN_PATH_BYTES:
        yield bytes(address.path)
    else:
        with _opened(address.path.parent, os.O_PATH) as folder:
            yield os.fsencode(f"/proc/self/fd/{folder}/{address.path.name}")


class WakeupSocket:
    """A socket pair that wakes a polling thread. `wake` is safe anywhere, even after `close`."""

    def __init__(self) -> None:
        self.socket, self._writer = socket.socketpair()
        self.socket.setblocking(False)
        self._writer.setblocking(False)

    def wake(self) -> None:
        with suppress(OSError):
            send(self._writer, b"!")

    def clear(self) -> None:
        receive(self.socket, 4096)

    def close(self) -> None:
        self._writer.close()
        self.socket.close()
