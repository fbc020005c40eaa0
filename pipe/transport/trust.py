"""Access control for connections. Both ends apply the same rules."""

import os
import pwd
import socket
import ssl
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from ...errors import ConfigurationError
from ..arguments import check_flags, require
from .address import Address, PathName


@dataclass(frozen=True, slots=True)
class Tls:
    """PEM files for mutual TLS: this end's certificate and key, and who signs the other's."""

    certificate: PathName
    key: PathName
    authority: PathName


class Trust:
    """Decides which peers are allowed, and holds the TLS context.

    Unix sockets admit this user, root and `users`. TCP beyond loopback needs TLS, or `insecure`.
    """

    def __init__(
        self,
        addresses: Iterable[Address],
        users: Iterable[str | int],
        tls: Tls | None,
        insecure: bool,
        *,
        server: bool,
    ) -> None:
        check_flags(insecure=insecure)
        require(isinstance(tls, Tls | None), "tls", "a Tls(certificate, key, authority)", tls)
        listed = (
            list(users) if isinstance(users, Iterable) and not isinstance(users, str) else [users]
        )
        usable = all(isinstance(user, str | int) and not isinstance(user, bool) for user in listed)
        require(usable, "allow_users", "a list of names or uids", users)
        self.others = set(map(_uid, listed))
        self.context = _context(tls, server) if tls else None
        for address in addresses:
            if not (address.is_local or tls or insecure):
                raise ConfigurationError(
                    f"{address.text} reaches beyond this machine, so it needs mutual TLS, "
                    "or to be marked insecure"
                )

    def check(self, connection: socket.socket) -> None:
        """Raise PermissionError if the peer of a Unix socket is a user who is not allowed."""
        if connection.family == socket.AF_UNIX:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            _, uid, _ = struct.unpack("iII", credentials)
            if uid not in (0, os.geteuid(), *self.others):
                raise PermissionError(f"the other end belongs to user {uid}, who is not allowed")


def _context(tls: Tls, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    certificate, key, authority = map(os.path.expanduser, (tls.certificate, tls.key, tls.authority))
    files = f"{certificate} with the key {key}"
    try:
        context.load_cert_chain(certificate, key, password="")  # never a prompt
        files = authority
        context.load_verify_locations(authority)
    except OSError as error:
        raise ConfigurationError(f"TLS cannot use {files}: {error.strerror or error}") from None
    return context


def _uid(user: str | int) -> int:
    if isinstance(user, int) or user.isdecimal():
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise ConfigurationError(f"there is no user {user!r}") from None
