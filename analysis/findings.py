"""The result types of `explain` and `diff`: a finding and its cause."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any


class Cause(StrEnum):
    """Why time was lost. The file of the same name in `causes/` detects each."""

    LAYER_SLOWER = "layer_slower"
    INPUT_SHAPE = "input_shape"
    CPU_CONTENTION = "cpu_contention"
    BACKEND_FALLBACK = "backend_fallback"
    LOCK_WAIT = "lock_wait"
    MODEL_CHANGED = "model_changed"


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
    network: str = ""
    onset_inference: int | None = None
    onset_unix_ns: int | None = None
    ended_inference: int | None = None


def ranked(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """Return the findings as JSON, the most costly first."""
    return [asdict(finding) for finding in sorted(findings, key=lambda f: -f.delta_ns)]
