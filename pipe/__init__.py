"""Profiling: records what each layer cost, and carries it to sinks, files and profilers.

- `model/`: the values that every sink receives.
- `service/`: the profiled process's side. `recording/` buffers inferences, and `delivery/` sends
  them. A full ring or a full queue drops an inference there, and counts it.
- `wire/`: batches to bytes and back. `armnn/` writes and reads Arm's standard packets, and
  `compact/` our own encoding.
- `transport/`: addresses, sockets and access control.
- `collector/`: the server that receives from many processes.
- `capture/`: capture files.
"""

from .capture import read_capture
from .collector import Collector
from .interfaces import IInitialiseProfilingService, IReportStructure, Sink
from .model import Batch
from .service import ProfilingOptions, ProfilingService, Stages
from .transport import Tls

__all__ = [
    "Batch",
    "Collector",
    "IInitialiseProfilingService",
    "IReportStructure",
    "ProfilingOptions",
    "ProfilingService",
    "Sink",
    "Stages",
    "Tls",
    "read_capture",
]
