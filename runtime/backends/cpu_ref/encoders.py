"""The operators of `ai.onnx.ml` that turn categories and maps into tensors, and back."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...graph import Layer
from ..layerwise import Workload
from .kernel import Array, Kernels

_KINDS: dict[str, tuple[Any, Any]] = {
    "string": (object, "_Unused"),
    "int64": (np.int64, -1),
    "float": (np.float32, -0.0),
}
"""The types of keys and values as attributes name them, and the default for a key not found."""


def _finder(keys: Iterable[Any]) -> Callable[[Array], Array]:
    """The function that gives each value's place among `keys`, or -1. NaN equals NaN."""
    places = {key if key == key else None: i for i, key in reversed(list(enumerate(keys)))}

    def find(x: Array) -> Array:
        values = x.ravel().tolist()
        if None in places:
            values = [value if value == value else None for value in values]
        return np.array([places.get(value, -1) for value in values], np.intp).reshape(x.shape)

    return find


def _lookup(keys: Iterable[Any], values: Any, default: Any, dtype: Any) -> Workload:
    find, table = _finder(keys), np.array([*values, default], dtype)
    return lambda x: np.asarray(table[find(x)], dtype)


def _two_ways(layer: Layer, texts: list[str], numbers: Iterable[int]) -> Workload:
    get = layer.attributes.get
    to_text = _lookup(numbers, texts, get("default_string", "_Unused"), object)
    to_number = _lookup(texts, numbers, get("default_int64", -1), np.int64)
    return lambda x: to_text(x) if x.dtype.kind == "i" else to_number(x)


def _category_mapper(layer: Layer) -> Workload:
    return _two_ways(layer, layer.attributes["cats_strings"], layer.attributes["cats_int64s"])


def _label_encoder(layer: Layer) -> Workload:
    given = layer.attributes
    if "classes_strings" in given:
        return _two_ways(layer, given["classes_strings"], range(len(given["classes_strings"])))

    def column(role: str) -> Array:
        lists = (np.array(given[n], _KINDS[x][0]) for x in _KINDS if (n := f"{role}_{x}s") in given)
        return np.ravel(next(lists, given.get(f"{role}_tensor", ())))

    keys, values = column("keys"), column("values")
    if len(keys) != len(values):
        raise ValueError(f"it has {len(keys)} keys and {len(values)} values")
    kind = {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")
    default = given.get("default_tensor", given.get(f"default_{kind}", _KINDS[kind][1]))
    return _lookup(keys.tolist(), values, np.ravel(default).item(0), values.dtype)


def _one_hot(layer: Layer) -> Workload:
    categories = layer.attributes.get("cats_strings") or layer.attributes["cats_int64s"]
    find = _finder(categories)

    def run(x: Array) -> Array:
        places = find(x.astype(np.int64) if x.dtype.kind == "f" else x).ravel()
        known = np.flatnonzero(places >= 0)
        if len(known) < x.size and not layer.attributes.get("zeros", 1):
            raise ValueError(f"{x.item(places.argmin())!r} is not one of its categories")
        y = np.zeros((x.size, len(categories)), np.float32)
        y[known, places[known]] = 1
        return y.reshape(*x.shape, len(categories))

    return run


def _dict_vectorizer(layer: Layer) -> Workload:
    words = layer.attributes.get("string_vocabulary") or layer.attributes["int64_vocabulary"]

    def run(entries: dict[Any, Any]) -> Array:
        if any(isinstance(value, str) for value in entries.values()):
            return np.array([[entries.get(word, "") for word in words]], object)
        return np.array([[entries.get(word, 0) for word in words]])

    return run


def _cast_map(layer: Layer) -> Workload:
    get = layer.attributes.get
    dtype = _KINDS[get("cast_to", "TO_FLOAT").removeprefix("TO_").lower()][0]

    def run(entries: dict[int, Any]) -> Array:
        keys = range(get("max_map", 1)) if get("map_form") == "SPARSE" else sorted(entries)
        if dtype is object:
            texts = [entries.get(key, "0.f") for key in keys]
            return np.array([[x if isinstance(x, str) else f"{x:f}" for x in texts]], object)
        return np.array([[float(entries.get(key, 0)) for key in keys]]).astype(dtype)

    return run


def _feature_vectorizer(layer: Layer) -> Workload:
    def run(*inputs: Array) -> Array:
        parts = []
        for x, width in zip(inputs, layer.attributes["inputdimensions"], strict=True):
            rows = x.reshape(len(x) if x.ndim > 1 else 1, -1)[:, :width]
            parts.append(np.pad(rows.astype(np.float32), [(0, 0), (0, width - rows.shape[1])]))
        return np.concatenate(parts, 1)

    return run


def _zip_map(layer: Layer) -> Workload:
    labels = layer.attributes.get("classlabels_strings") or layer.attributes["classlabels_int64s"]

    def run(x: Array) -> list[dict[Any, float]]:
        rows = x.tolist() if x.ndim > 1 else [x.tolist()]
        if x.shape[-1] != len(labels):
            raise ValueError(f"it has {len(labels)} labels for {x.shape[-1]} scores")
        return [dict(zip(labels, row)) for row in rows]  # noqa: B905  (`strict` costs a third)

    return run


KERNELS: Kernels = {
    "ai.onnx.ml.CastMap": _cast_map,
    "ai.onnx.ml.CategoryMapper": _category_mapper,
    "ai.onnx.ml.DictVectorizer": _dict_vectorizer,
    "ai.onnx.ml.FeatureVectorizer": _feature_vectorizer,
    "ai.onnx.ml.LabelEncoder": _label_encoder,
    "ai.onnx.ml.OneHotEncoder": _one_hot,
    "ai.onnx.ml.ZipMap": _zip_map,
}
