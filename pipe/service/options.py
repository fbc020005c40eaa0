"""What to profile, and where to send it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import ConfigurationError
from ..interfaces import Sink

PathName = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class ProfilingOptions:
    """The defaults stamp every layer into the ring and open no socket."""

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

    def __post_init__(self) -> None:
        if self.ring_bytes <= 0:
            raise ConfigurationError(f"ring_bytes must be positive, not {self.ring_bytes}")
