"""The data model: networks, plans, inferences and counters. A sink sees nothing else."""

from .batch import NOT_MEASURED, Batch, ClockAnchor, Column, Inferences, Process, now_ns
from .counters import Counter, CounterSample
from .structure import Fallback, Layer, Memory, Network, Plan, Shape, Workload

__all__ = [
    "NOT_MEASURED",
    "Batch",
    "ClockAnchor",
    "Column",
    "Counter",
    "CounterSample",
    "Fallback",
    "Inferences",
    "Layer",
    "Memory",
    "Network",
    "Plan",
    "Process",
    "Shape",
    "Workload",
    "now_ns",
]
