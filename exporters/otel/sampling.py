"""Decides which inferences become spans."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...errors import ConfigurationError
from ...pipe.model import Column, Inferences, Process
from ...pipe.model.inferences import symbol_values
from ...pipe.trace_ids import trace_ids
from . import settings

DEFAULT_RATIO = 0.01
REASONS = ("error", "slow", "first", "parent", "ratio", "summary")
"""Why an inference was sampled. When there is no room for all, the earlier reasons win."""

SLOW_FACTOR = 2
SLOW_MARGIN_NS = 100_000
"""Keeps a tiny model's ordinary jitter from counting as slow."""
MEDIAN_WINDOW = 256
MAX_SIZE_CLASSES = 128

_SAMPLERS = {
    f"{prefix}{name}": ratio
    for prefix in ("parentbased_", "")
    for name, ratio in (("traceidratio", None), ("always_on", 1.0), ("always_off", 0.0))
}


def named_sampler() -> str:
    """The value of OTEL_TRACES_SAMPLER, or "" if it is unset or unsupported."""
    return settings.choice("OTEL_TRACES_SAMPLER", _SAMPLERS, "")


@dataclass(frozen=True, slots=True)
class Policy:
    """The sampling settings: the share of inferences to trace, and what counts as slow."""

    ratio: float
    slow_ns: float | None
    """None compares each inference with its plan's recent median."""
    roots: bool = True
    """Whether an inference outside any span may start a trace."""
    children: bool = True

    @classmethod
    def chosen(cls, ratio: float | None, slow_seconds: float | None) -> "Policy":
        """Build a policy from the arguments. Without a ratio, OTEL_TRACES_SAMPLER decides."""
        if slow_seconds is not None and not slow_seconds >= 0:
            raise ConfigurationError(f"the slow threshold must be 0 s or more, not {slow_seconds}")
        slow_ns = None if slow_seconds is None else slow_seconds * 1e9
        if ratio is not None:
            if not 0 <= ratio <= 1:
                raise ConfigurationError(f"the sample ratio must be from 0 to 1, not {ratio}")
            return cls(ratio, slow_ns)
        if not (name := named_sampler()):
            return cls(DEFAULT_RATIO, slow_ns)
        if (ratio := _SAMPLERS[name]) is None:
            ratio = settings.number("OTEL_TRACES_SAMPLER_ARG", 1, most=1)
        return cls(ratio, slow_ns, not name.endswith("always_off"), name != "always_off")


@dataclass(frozen=True, slots=True)
class SampledInferences:
    """The inferences of a batch that were sampled, in order of priority."""

    indices: Column
    reasons: Column
    """Indices into REASONS."""

    @property
    def failed_or_slow(self) -> NDArray[np.bool_]:
        """Mask of the inferences that were sampled for an error or for being slow."""
        return self.reasons <= REASONS.index("slow")

    @property
    def is_summary(self) -> bool:
        """Whether this is a span that stands for many inferences, and so is no exemplar."""
        return bool(self.reasons[0] == REASONS.index("summary"))

    @property
    def reason_names(self) -> list[str]:
        return [REASONS[reason] for reason in self.reasons.tolist()]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, part: slice | NDArray[np.bool_]) -> "SampledInferences":
        return SampledInferences(self.indices[part], self.reasons[part])


class Sampler:
    """Samples the inferences of one plan. One whose parent span is unsampled is never traced."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._recent_ns: dict[bytes, Column] = {}

    def sample(self, process: Process, runs: Inferences, want_first: bool) -> SampledInferences:
        """Choose which of `runs` to trace. `want_first` adds the first that may be traced."""
        policy = self._policy
        has_parent = runs.trace_id.any(axis=1)
        asked = has_parent & (runs.trace_flags & 1).astype(bool) & policy.children
        allowed = asked | (~has_parent & policy.roots)

        wanted = np.zeros((len(REASONS), len(runs)), bool)
        error, slow, first, parent, ratio, _ = wanted
        error[list(runs.errors)] = True
        slow[:] = self._slow(runs)
        first[allowed.argmax()] = want_first
        parent[:] = asked
        # By the trace id, so that every exporter of an inference makes the same choice.
        ratio[:] = trace_ids(process, runs).view(">u8")[:, 1] >> 11 < policy.ratio * 2**53

        indices = np.flatnonzero(wanted.any(axis=0) & allowed)
        reasons = wanted[:, indices].argmax(axis=0)
        order = reasons.argsort(kind="stable")
        return SampledInferences(indices[order], reasons[order])

    def _slow(self, runs: Inferences) -> NDArray[np.bool_]:
        """Mask of the inferences over the slow threshold: a fixed one, or from the median."""
        latency_ns = runs.duration_ns + np.maximum(runs.wait_ns, 0)
        if self._policy.slow_ns is not None:
            return latency_ns >= self._policy.slow_ns
        slow = np.zeros(len(runs), bool)
        for size_class, members in _size_classes(runs):
            recent_ns = self._recent_ns.pop(size_class, latency_ns[:0])
            seen_ns = np.concatenate([recent_ns, latency_ns[members]])
            # The oldest are the measure, so that a batch which is slow throughout is seen to be.
            usual_ns = np.sort(seen_ns[:MEDIAN_WINDOW])
            median_ns = int(usual_ns[(len(usual_ns) - 1) // 2])
            limit_ns = max(SLOW_FACTOR * median_ns, median_ns + SLOW_MARGIN_NS)
            slow[members] = latency_ns[members] > limit_ns
            self._recent_ns[size_class] = seen_ns[-MEDIAN_WINDOW:].copy()
            if len(self._recent_ns) > MAX_SIZE_CLASSES:
                del self._recent_ns[next(iter(self._recent_ns))]
        return slow


def _size_classes(runs: Inferences) -> Iterator[tuple[bytes, Column | slice]]:
    """Group inferences whose sizes are alike, to half a power of two: a long input is not slow."""
    if not runs.plan.symbols:
        yield b"", slice(None)
        return
    steps = (2 * np.log2(np.maximum(symbol_values(runs), 1))).astype(np.uint8)
    classes, groups = np.unique(steps, axis=0, return_inverse=True)
    for group, size_class in enumerate(classes):
        yield size_class.tobytes(), np.flatnonzero(groups == group)
