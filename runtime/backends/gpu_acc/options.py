"""GpuAcc's options, checked when the backend is made."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from ....errors import ConfigurationError


class TuningLevel(StrEnum):
    """How many configurations are tried for each matrix product that has not been tuned yet."""

    NONE = "none"
    RAPID = "rapid"
    NORMAL = "normal"
    EXHAUSTIVE = "exhaustive"

    def covers(self, other: "TuningLevel") -> bool:
        """Whether this level is at least as thorough as `other`."""
        levels = list(TuningLevel)
        return levels.index(self) >= levels.index(other)


@dataclass(frozen=True)
class Options:
    """GpuAcc's parsed options. docs/reference/gpu.md describes each."""

    device: str | None = None
    fast_math: bool = False
    float16: bool = False
    tuning_level: TuningLevel = TuningLevel.NONE
    tuning_file: Path | bool = True
    heuristics_file: Path | bool = True
    sample_every: int | None = None
    memory_limit: int | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        values = {}
        for name, value in given.items():
            read, expected = _READERS[name]
            try:
                if value is not None:
                    values[name] = read(value)
            except (TypeError, ValueError):
                raise ConfigurationError(
                    f"GpuAcc's option {name!r} must be {expected}, not {value!r}"
                ) from None
        return cls(**values)


def _text(value: Any) -> str:
    return str.strip(value)


def _flag(value: Any) -> bool:
    # onnxruntime's provider options are all text.
    spelling = str(value).lower()
    if spelling not in ("true", "false", "1", "0"):
        raise ValueError
    return spelling in ("true", "1")


def _positive(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral | str) or int(value) < 1:
        raise ValueError
    return int(value)


def _level(value: Any) -> TuningLevel:
    """Parse a tuning level from its name, or from Arm NN's number for it."""
    numbered = {str(number): level for number, level in enumerate(TuningLevel)}
    return numbered.get(str(value)) or TuningLevel(_text(value).lower())


def _file(value: Any) -> Path | bool:
    if isinstance(value, bool):
        return value
    if not os.fspath(value):
        raise ValueError
    return Path(value).expanduser().resolve()


_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "device": (_text, "a type of device or part of its name"),
    "fast_math": (_flag, "true or false"),
    "float16": (_flag, "true or false"),
    "tuning_level": (_level, f"one of {', '.join(TuningLevel)}"),
    "tuning_file": (_file, "a path, or False for none"),
    "heuristics_file": (_file, "a path, or False for none"),
    "sample_every": (_positive, "a positive whole number"),
    "memory_limit": (_positive, "a positive number of bytes"),
}
OPTION_NAMES = frozenset(field.name for field in fields(Options))
