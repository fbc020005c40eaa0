"""The operators on strings, with the tokeniser that scikit-learn's text pipelines export."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...graph import Layer, Shape
from ..layerwise import Workload
from .kernel import Array, Kernels, always


def _padded(rows: Sequence[Sequence[str]], shape: Shape, blank: str) -> Array:
    """A list of strings for each place in `shape`, along a new last axis."""
    y = np.full((len(rows), max(map(len, rows), default=0)), blank, object)
    for out, row in zip(y, rows, strict=True):
        out[: len(row)] = row
    return y.reshape(*shape, y.shape[1])


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.ASCII)  # as RE2, whose syntax ONNX names, reads \w and \b
    except re.error as error:
        raise ValueError(f"the pattern {pattern!r} cannot be used: {error}") from error


def _full_match(layer: Layer) -> Workload:
    matches = _compiled(layer.attributes.get("pattern", "")).fullmatch
    return lambda x: np.array([bool(matches(text)) for text in x.flat], bool).reshape(x.shape)


def _split(layer: Layer) -> Workload:
    delimiter = layer.attributes.get("delimiter") or None
    most = layer.attributes.get("maxsplit", -1)

    def run(x: Array) -> tuple[Array, Array]:
        texts = (text if delimiter else text.strip() for text in x.flat)
        rows: list[list[str]] = [text.split(delimiter, most) if text else [] for text in texts]
        return _padded(rows, x.shape, ""), np.array([*map(len, rows)], np.int64).reshape(x.shape)

    return run


def _normalizer(layer: Layer) -> Workload:
    get = layer.attributes.get
    changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    change = changes[get("case_change_action", "NONE")]
    compared = changes["NONE" if get("is_case_sensitive") else "LOWER"]
    dropped = set(map(compared, get("stopwords", ())))

    def run(x: Array) -> Array:
        if x.shape[:-1] not in ((), (1,)):
            raise ValueError(f"the input is {x.shape}, and must be one list of strings")
        kept = [change(text) for text in x.flat if compared(text) not in dropped]
        return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)

    return run


def _tokenizer(layer: Layer) -> Workload:
    get = layer.attributes.get
    finder = _compiled(get("tokenexp", ".")) if get("tokenexp") else None
    separators = [_compiled(pattern) for pattern in get("separators", ()) if pattern]

    def tokens(text: str) -> list[str]:
        found = [match[0] for match in finder.finditer(text)] if finder else [text]
        for separator in separators:
            found = [x for part in found for x in separator.split(part)[:: separator.groups + 1]]
        found = found if finder or separators else list(text)
        found = [token for token in found if len(token) >= get("mincharnum", 1)]
        return ["\x02", *found, "\x03"] if get("mark") else found

    return lambda x: _padded([*map(tokens, x.flat)], x.shape, get("pad_value", "")) if x.size else x


def _n_grams(layer: Layer) -> Workload:
    given, mode = layer.attributes, layer.attributes["mode"]
    pool, columns = given.get("pool_strings") or given["pool_int64s"], given["ngram_indexes"]
    grams: list[tuple[Any, ...]] = []
    for n, (start, end) in enumerate(itertools.pairwise([*given["ngram_counts"], len(pool)]), 1):
        grams += zip(*(pool[start + i : end : n] for i in range(n)), strict=True)
    column_of, width = dict(zip(grams, columns, strict=False)), max(columns) + 1
    longest = min(given["max_gram_length"], len(given["ngram_counts"]))
    weights = np.ones(width, np.float32)
    if mode != "TF" and given.get("weights"):
        weights[columns] = given["weights"]

    def found_in(row: list[Any]) -> list[int]:
        places: list[int | None] = []
        for n in range(given["min_gram_length"], longest + 1):
            for gap in range(1, 2 + min(given["max_skip_count"], len(row)) * (n > 1)):
                places += map(column_of.get, zip(*(row[i * gap :] for i in range(n)), strict=False))
        return [place for place in places if place is not None]

    def run(x: Array) -> Array:
        rows = np.atleast_2d(x).tolist()
        y = np.zeros((len(rows), width), np.float32)
        for out, row in zip(y, rows, strict=True):
            np.add.at(out, found_in(row), np.float32(1))
        y = np.minimum(y, 1) if mode == "IDF" else y
        return np.asarray(y * weights).reshape(*x.shape[:-1], width)

    return run


KERNELS: Kernels = {
    "RegexFullMatch": _full_match,
    "StringConcat": always(lambda a, b: np.asarray(a.astype(object) + b.astype(object), object)),
    "StringNormalizer": _normalizer,
    "StringSplit": _split,
    "TfIdfVectorizer": _n_grams,
    "com.microsoft.Tokenizer": _tokenizer,
}
