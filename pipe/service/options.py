"""What to profile, and where to send it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import ConfigurationError
from ..arguments import check_flags, check_paths, check_sizes
from ..sink import Sink, check_sinks
from ..transport import Address, Tls, parse_addresses
from ..transport.address import PathName


@dataclass(frozen=True, slots=True)
class ProfilingOptions:
    """The settings of a service. The defaults time every layer and open no socket."""

    enabled: bool = True
    """False takes no stamps and starts no thread."""
    address: PathName | Sequence[PathName] | None = None
    """The profilers to connect to, and keep retrying. None reads `LAYERTAP_ADDRESS`."""
    timeline: bool = True
    """Send timings from the acknowledgement on, without waiting to be activated."""
    record: PathName | None = None
    """A capture file to write."""
    sinks: Sequence[Sink] = ()
    ring_bytes: int = 16 << 20
    """The bound on inferences that await the pump, and on the past kept for a late collector."""
    outgoing_capture: PathName | None = None
    """A copy of the bytes sent to the first address, as Arm NN makes."""
    incoming_capture: PathName | None = None
    """Likewise, of the bytes received."""
    file_only: bool = False
    """Open no socket, and write Arm's standard packets to `outgoing_capture`. Having no address
    comes to the same."""
    allow_users: Sequence[str | int] = ()
    """Who may own a profiler's Unix socket, besides this user and root."""
    tls: Tls | None = None
    """For TCP addresses. Those beyond loopback need this, or `insecure`."""
    insecure: bool = False

    def __post_init__(self) -> None:
        check_flags(enabled=self.enabled, timeline=self.timeline, file_only=self.file_only)
        check_sizes(ring_bytes=self.ring_bytes)
        check_sinks(self.sinks)
        check_paths(
            record=self.record,
            outgoing_capture=self.outgoing_capture,
            incoming_capture=self.incoming_capture,
        )
        if self.file_only and self.outgoing_capture is None and self.record is None:
            raise ConfigurationError("file_only needs a file: give outgoing_capture or record")


def addresses_of(options: ProfilingOptions) -> list[Address]:
    """The addresses to connect to: those in the options, or else in `LAYERTAP_ADDRESS`."""
    if options.file_only or not options.enabled:
        return []
    if options.address is not None:
        return parse_addresses(options.address)
    listed = os.environ.get("LAYERTAP_ADDRESS", "").split(",")
    try:
        return parse_addresses([text.strip() for text in listed if text.strip()])
    except ConfigurationError as error:
        raise ConfigurationError(f"LAYERTAP_ADDRESS: {error}") from None
