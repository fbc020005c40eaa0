"""The receiving side: a server for any number of processes, on layertap or on Arm NN.

`collector` accepts each `peer`, whose `conversation` decodes its stream into batches.
`deduplication` removes replays, and `fan_out` writes the rest to the sinks.
"""

from .collector import Collector, Health

__all__ = ["Collector", "Health"]
