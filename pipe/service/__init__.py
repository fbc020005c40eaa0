"""The profiled side: recorders fill a ring, and a pump feeds sinks, files and profilers from it."""

from .counters import ArmNNCounters, CounterHandle
from .options import ProfilingOptions
from .outbox import Accounting
from .recorder import Recorder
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
