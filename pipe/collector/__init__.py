"""The listening side: it serves any number of processes, on layertap or on Arm NN."""

from .collector import Collector, Health

__all__ = ["Collector", "Health"]
