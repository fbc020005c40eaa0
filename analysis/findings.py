"""The result types of `explain` and `diff`: a finding and its cause."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from ..text import duration


class Cause(StrEnum):
    """Why time was lost. The file of the same name in `causes/` detects each."""

    LAYER_SLOWER = "layer_slower"
    INPUT_SHAPE = "input_shape"
    CPU_CONTENTION = "cpu_contention"
    BACKEND_FALLBACK = "backend_fallback"
    LOCK_WAIT = "lock_wait"
    MODEL_CHANGED = "model_changed"
    GC_PAUSE = "gc_pause"
    REPLANNING = "replanning"
    INPUT_CONVERSION = "input_conversion"
    INPUT_VALUES = "input_values"
    CONFIG_CHANGED = "config_changed"
    MEMORY_PRESSURE = "memory_pressure"
    GPU_THROTTLED = "gpu_throttled"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True, slots=True)
class Finding:
    """One cause of lost time."""

    cause: Cause
    delta_ns: int
    """The time that it adds to each inference, while it lasts."""
    summary: str
    evidence: tuple[str, ...] = ()
    layer: str | None = None
    backend: str | None = None
    previous_backend: str | None = None
    reason: str | None = None
    """Why the preferred backend declined the layer."""
    advice: str = ""
    """One concrete step to take."""
    kind: str | None = None
    """A finer cause, such as `quota` for contention; None if there is no evidence of one."""
    network: str = ""
    service: str = ""
    onset_inference: int | None = None
    onset_unix_ns: int | None = None
    ended_inference: int | None = None
    ended_unix_ns: int | None = None


def from_to(old_ns: float, new_ns: float) -> str:
    """Format a change of time for a finding's sentence: `from 1.20 ms to 3.00 ms`."""
    return f"from {duration(old_ns)} to {duration(new_ns)}"


def ranked(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """Return the findings as JSON, the most costly first."""
    return [asdict(finding) for finding in sorted(findings, key=lambda f: -f.delta_ns)]
