"""The sending side: `ProfilingService`, which runs in the profiled process.

An inference goes recorder -> ring -> pump (in `recording/`), then queue -> sink, file or socket (in
`delivery/`). It can be dropped for lack of room at two points, and is counted at both:

- "ring": `Ring.admit` in `recording/ring.py`, when the pump has fallen behind.
- "queue": `DestinationQueue._enqueue` in `delivery/destination_queue.py`, when one destination has.
"""

from .counters import ArmNNCounters, CounterHandle
from .delivery.destination_queue import Accounting
from .options import ProfilingOptions
from .recording.recorder import Recorder
from .service import ProfilingService
from .stages import Stages

__all__ = [
    "Accounting",
    "ArmNNCounters",
    "CounterHandle",
    "ProfilingOptions",
    "ProfilingService",
    "Recorder",
    "Stages",
]
