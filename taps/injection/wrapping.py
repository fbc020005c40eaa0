"""Replaces a runtime's methods with a tap's."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

Method = Callable[..., Any]


def wrap_methods(kind: type | None, wrappers: Mapping[str, Callable[[Method], Method]]) -> None:
    """Replace each method of these names by its wrapper's result, if this version has it."""
    for name, wrap in wrappers.items():
        if kind is None or (found := inspect.getattr_static(kind, name, None)) is None:
            continue
        plain = found.__func__ if isinstance(found, classmethod) else getattr(kind, name)
        wrapper = functools.wraps(plain)(wrap(plain))
        setattr(kind, name, classmethod(wrapper) if isinstance(found, classmethod) else wrapper)
