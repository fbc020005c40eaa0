"""The receiving side: a server for any number of processes, on layertap or on Arm NN.

`collector` accepts each `peer`, whose `conversation` decodes its stream into batches.
`deduplication` removes replays, and `fan_out` writes the rest to the sinks.
`armnn_governor` keeps the timeline from harming a program on Arm NN.
"""

from .collector import Collector
from .health import Health

__all__ = ["Collector", "Health"]
