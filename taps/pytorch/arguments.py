"""Reads the tensors among a module's arguments and results. It never reads their values."""

from collections import UserDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from torch import Tensor

from ...pipe.model import NOT_MEASURED, Fact
from ...pipe.tokens import CACHE, token_facts
from ..recording.plans import Inputs

MAX_ITEMS = 16
"""Of a list or a dict among the arguments, so many items are read."""
MAX_DEPTH = 2
_CACHE_KEYWORDS = CACHE, "cache", "cache_params"
"""The names that the versions of transformers give a generator's cache."""
_SEQUENCES, _MAPPINGS = (list, tuple), (dict, UserDict)

Keywords = dict[str, Any]


def call_key(arguments: tuple[Any, ...], keywords: Keywords) -> Hashable:
    """A value that is equal for calls that `describe` would not tell apart."""
    if not keywords and len(arguments) == 1 and type(only := arguments[0]) is Tensor:
        return only.shape, only.dtype, only.is_cpu or only.device
    key: list[Hashable] = [_cached_tokens(keywords)]
    for name, tensor in _tensors(enumerate(arguments), keywords):
        key += name, tensor.shape, tensor.dtype, tensor.device
    return tuple(key)


def describe(
    parameters: Sequence[str], arguments: tuple[Any, ...], keywords: Keywords
) -> tuple[Inputs, list[Tensor], dict[Fact, int]]:
    """A call's named shapes, its tensors, and its facts if it is a step of a generator."""
    named = [
        (parameters[at] if at < len(parameters) else f"input{at}", value)
        for at, value in enumerate(arguments)
    ]
    tensors = dict(_tensors(named, keywords))
    inputs: Inputs = tuple((str(name), tuple(map(int, x.shape))) for name, x in tensors.items())
    cached = _cached_tokens(keywords)
    facts = {} if cached is None else token_facts(inputs, cached)
    if cached is not None and cached > 0:
        inputs += ((CACHE, (cached,)),)
    return inputs, list(tensors.values()), facts


def first_tensor(values: Iterable[Any], depth: int = MAX_DEPTH) -> Tensor | None:
    """The first tensor among these values, or inside them."""
    for value in values:
        if isinstance(value, Tensor):
            return value
        if depth and isinstance(value, _SEQUENCES + _MAPPINGS):
            inside = value if isinstance(value, _SEQUENCES) else value.values()
            if (found := first_tensor(islice(inside, MAX_ITEMS), depth - 1)) is not None:
                return found
    return None


def _tensors(
    positional: Iterable[tuple[Any, Any]], keywords: Keywords
) -> Iterator[tuple[Any, Tensor]]:
    for name, value in (*positional, *keywords.items()):
        if isinstance(value, Tensor):
            yield name, value
        elif value is not None and name not in _CACHE_KEYWORDS:
            yield from _tensors_inside(name, value, MAX_DEPTH)


def _tensors_inside(name: Any, value: Any, depth: int) -> Iterator[tuple[Any, Tensor]]:
    if isinstance(value, _SEQUENCES + _MAPPINGS):
        items = enumerate(value) if isinstance(value, _SEQUENCES) else value.items()
        for key, item in islice(items, MAX_ITEMS):
            if isinstance(item, Tensor):
                yield f"{name}.{key}", item
            elif depth > 1:
                yield from _tensors_inside(f"{name}.{key}", item, depth - 1)


def _cached_tokens(keywords: Keywords) -> int | None:
    """The length of a generator's cache: None for another call, -1 if it cannot be read."""
    cache = next((x for name in _CACHE_KEYWORDS if (x := keywords.get(name)) is not None), None)
    if isinstance(cache, _SEQUENCES):
        keys = first_tensor(cache)
        return int(keys.shape[-2]) if keys is not None and keys.dim() > 2 else 0
    if cache is not None and hasattr(cache, "get_seq_length"):
        # A recurrent model's state has no length.
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            if type(length := cache.get_seq_length()) is int:  # else only a device knows it
                return length
        return NOT_MEASURED
    return NOT_MEASURED if CACHE in keywords or keywords.get("use_cache") is True else None
