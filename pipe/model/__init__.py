"""The data model: networks, plans, inferences and counters. A sink sees nothing else."""

from .batch import Batch, ClockAnchor, Process, now_ns
from .counters import Counter, CounterSample
from .facts import Fact
from .inferences import NOT_MEASURED, Column, Inferences, RowTimes
from .polynomial import Polynomial
from .structure import (
    Fallback,
    Formulas,
    Layer,
    Memory,
    Network,
    Plan,
    Preparation,
    Shape,
    Workload,
)

__all__ = [
    "NOT_MEASURED",
    "Batch",
    "ClockAnchor",
    "Column",
    "Counter",
    "CounterSample",
    "Fact",
    "Fallback",
    "Formulas",
    "Inferences",
    "Layer",
    "Memory",
    "Network",
    "Plan",
    "Polynomial",
    "Preparation",
    "Process",
    "RowTimes",
    "Shape",
    "Workload",
    "now_ns",
]
