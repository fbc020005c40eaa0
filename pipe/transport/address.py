"""Parses addresses: `default`, `gatord`, `@name`, a path or `[tcp://]host:port`."""

import ipaddress
import os
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from ...errors import ConfigurationError
from ..arguments import require

PathName = str | os.PathLike[str]
SUN_PATH_BYTES = 108
_FORMS = "default, gatord, @name, a path or host:port"


@dataclass(frozen=True, slots=True)
class Address:
    """A parsed address. Exactly one of `path`, `abstract` and `tcp` is set."""

    text: str
    path: Path | None = None
    abstract: bytes | None = None
    tcp: tuple[str, int] | None = None

    @property
    def is_local(self) -> bool:
        """Whether the address is on this machine.

        Of host names only `localhost` counts: any other could resolve anywhere.
        """
        if self.tcp is None or self.tcp[0] == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.tcp[0]).is_loopback
        except ValueError:
            return False

    def check_folder(self) -> None:
        """Raise unless the default address's folder is private to this user.

        It may lie in a shared place, where another user could create it first.
        """
        if self.text == "default" and self.path is not None:
            found = self.path.parent.lstat()
            private = found.st_uid == os.geteuid() and not found.st_mode & 0o077
            if not (stat.S_ISDIR(found.st_mode) and private):
                raise PermissionError(f"{self.path.parent} is not a folder that only you can enter")


def parse_addresses(given: PathName | Sequence[PathName]) -> list[Address]:
    """Parse one address or several, leaving out duplicates."""
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    usable = all(isinstance(text, str | os.PathLike) for text in texts)
    require(usable, "an address", _FORMS, given)
    addresses = (_parse(os.fspath(text)) for text in texts)
    return list({(each.path, each.abstract, each.tcp): each for each in addresses}.values())


def _parse(text: str) -> Address:
    if text == "default":
        base = os.environ.get("XDG_RUNTIME_DIR", "")
        base = base if os.access(base, os.W_OK) else os.environ.get("TMPDIR") or "/tmp"
        return Address(text, path=Path(base, f"layertap-{os.geteuid()}", "collector.sock"))
    if text == "gatord" or (text.startswith("@") and len(text) > 1):
        name = b"\0" + os.fsencode("gatord_namespace" if text == "gatord" else text[1:])
        if len(name) > SUN_PATH_BYTES:
            raise ConfigurationError(f"the address {text} is over {SUN_PATH_BYTES} bytes long")
        return Address(text, abstract=name.ljust(SUN_PATH_BYTES, b"\0"))  # as Arm NN pads it
    host_and_port = "/" not in text and ":" in text and text.rpartition(":")[2].isdigit()
    if host_and_port or text.lower().startswith("tcp://"):
        try:
            url = urlsplit(f"tcp://{text}" if host_and_port else text)
            if url.hostname and url.port is not None and url.path in ("", "/"):
                return Address(text, tcp=(url.hostname.encode("idna").decode(), url.port))
        except ValueError:
            pass
    if text.strip() in ("", "@") or "://" in text or "\0" in text or host_and_port:
        raise ConfigurationError(f"{text!r} is not an address: use {_FORMS}")
    return Address(text, path=Path(text).expanduser().absolute())
