"""The three interfaces of pipe: two for whatever is profiled, and `Sink` for consumers.

Arm NN's two receive a `ProfilingService`, which in turn takes them, so they are defined beside it.
"""

from .service.service import IInitialiseProfilingService, IReportStructure
from .sink import Sink

__all__ = ["IInitialiseProfilingService", "IReportStructure", "Sink"]
