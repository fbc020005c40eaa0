"""Checks of public arguments, so that a wrong type fails at once with the argument's name."""

import math
import os
from numbers import Integral, Real

from ..errors import ConfigurationError


def require(good: bool, name: str, wanted: str, value: object) -> None:
    """Raise a ConfigurationError that says what `name` must be, unless `good`."""
    if not good:
        raise ConfigurationError(f"{name} must be {wanted}, not {value!r:.60}")


def check_kind(name: str, value: object, kind: type) -> None:
    require(isinstance(value, kind), name, f"a {kind.__name__}", value)


def check_count(name: str, value: object, most: float = math.inf) -> None:
    span = "of at least 1" if most == math.inf else f"from 1 to {most:,}"
    usable = isinstance(value, Integral) and 1 <= int(value) <= most
    require(usable, name, f"a whole number {span}", value)


def check_flags(**flags: object) -> None:
    """Require booleans. The text "false", as from an environment variable, would be true."""
    for name, flag in flags.items():
        require(flag in (True, False), name, "True or False", flag)


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        usable = isinstance(size, Real) and not size < 1 and size < math.inf
        require(usable, name, "a positive, finite number", size)


def check_paths(**paths: object) -> None:
    for name, path in paths.items():
        require(isinstance(path, str | os.PathLike | None), name, "a path or None", path)
