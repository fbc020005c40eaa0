"""Profiling: the data model, Arm NN's wire protocol, the service that sends and the collector."""

from .interfaces import IInitialiseProfilingService, IReportStructure, Sink
from .model import Batch
from .service import ProfilingOptions, ProfilingService, Stages

__all__ = [
    "Batch",
    "IInitialiseProfilingService",
    "IReportStructure",
    "ProfilingOptions",
    "ProfilingService",
    "Sink",
    "Stages",
]
