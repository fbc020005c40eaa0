"""The profiled side: recorders fill a ring, and a pump feeds sinks, files and profilers from it."""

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
