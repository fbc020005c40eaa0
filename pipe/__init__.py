"""Profiling: the data model, Arm NN's wire protocol, the service that sends and the collector."""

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
