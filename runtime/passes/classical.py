"""Expands the numeric operators of `ai.onnx.ml` into standard ones around a bare core.

The cores are a tree ensemble that only combines its leaves, and an SVM with no transform. Where the
specification is silent, as on two classes with one score, this follows onnxruntime.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...errors import ModelError, one_line
from ..graph import Graph, Layer, Tensor
from ..graph.forest import aggregate_of, forest_of, listed
from ..graph.shape_inference import BAD_OPERAND_ERRORS
from .expansion import Expansion

_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order of TreeEnsemble's numbers for them."""


def _transform_of(layer: Layer) -> str:
    given = layer.attributes.get("post_transform", "NONE")
    name = dict(enumerate(_TRANSFORMS)).get(given, given)
    if name not in _TRANSFORMS:
        raise ValueError(f"there is no post_transform {given!r}")
    return str(name)


def _transformed(e: Expansion, scores: str, columns: int, dtype: Any = np.float32) -> str:
    """Apply the layer's `post_transform`. Only PROBIT has a meaning for a single column."""
    transform = _transform_of(e.layer)
    if transform == "PROBIT":
        return _probit(e, scores, dtype)
    if transform == "NONE" or columns == 1:
        return scores
    if transform == "SOFTMAX_ZERO":
        counts = e.add("Greater", e.add("Abs", scores), e.constant(1e-7, dtype))
        scores = e.add("Where", counts, scores, e.constant(-np.inf, dtype))
    return e.add("Sigmoid" if transform == "LOGISTIC" else "Softmax", scores)


def _probit(e: Expansion, p: str, dtype: Any) -> str:
    """The normal quantile, by Winitzki's approximation of the inverse of erf."""

    def apply(op: str, name: str, number: float) -> str:
        return e.add(op, name, e.constant(number, dtype))

    a, x = 0.147, apply("Sub", apply("Mul", p, 2), 1)
    log = e.add("Log", e.add("Sub", e.constant(1, dtype), e.add("Mul", x, x)))
    v = apply("Add", apply("Mul", log, 0.5), 2 / (math.pi * a))
    root = e.add("Sqrt", e.add("Sub", e.add("Mul", v, v), apply("Div", log, a)))
    size = e.add("Sqrt", apply("Mul", e.add("Abs", e.add("Sub", root, v)), 2))
    return e.add("Mul", size, e.add("Sign", x))


def _labels(layer: Layer) -> np.ndarray[Any, Any]:
    get = layer.attributes.get
    if texts := get("classlabels_strings"):
        return np.array(texts, object)
    if numbers := get("classlabels_int64s") or get("classlabels_ints"):
        return np.array(numbers, np.int64)
    raise ValueError("it has no class labels")


def _label_at(e: Expansion, places: str) -> str:
    labels = _labels(e.layer)
    if labels.tolist() == list(range(len(labels))):
        return places
    return e.add("Gather", e.constant(labels, labels.dtype), places)


def _best_class(e: Expansion, scores: str) -> tuple[str, str]:
    """A classifier's outputs, from a score for each class."""
    label = _label_at(e, e.add("ArgMax", scores, axis=1, keepdims=0))
    return label, _transformed(e, scores, len(_labels(e.layer)))


def _label_above(e: Expansion, score: str, cut: float) -> str:
    above = e.cast(e.add("Greater", score, e.constant(cut)), np.int64)
    return _label_at(e, e.add("Squeeze", above, e.constant([1], np.int64)))


def _two_classes(e: Expansion, score: str, cut: float, total: float) -> tuple[str, str]:
    """A classifier's outputs, from the second class's score. The two scores add up to `total`."""
    label, transform = _label_above(e, score, cut), _transform_of(e.layer)
    both = e.add("Mul", score, e.constant([-1, 1]))
    if transform == "LOGISTIC":
        return label, e.add("Sigmoid", both)
    both = e.add("Add", both, e.constant([total, 0])) if total else both
    return label, _transformed(e, both, 1)


def _rows(e: Expansion, *dtypes: Any) -> str:
    """The input as a matrix of one of `dtypes`, by default the first. A list is one row."""
    name = e.layer.inputs[0]
    given = e.tensors[name]
    x = name if any(given.dtype == np.dtype(each) for each in dtypes) else e.cast(name, dtypes[0])
    return x if given.rank == 2 else e.add("Flatten", x, axis=-1)


def _core(e: Expansion, op: str, x: str, attributes: dict[str, Any], count: int = 1) -> Any:
    """Append an `ai.onnx.ml` layer without the attributes that standard layers now apply."""
    dropped = ("base_values", "classlabels", "nodes_hitrates", "post_transform")
    kept = {name: value for name, value in attributes.items() if not name.startswith(dropped)}
    return e.append(op, (x,), kept, count, domain=e.layer.domain, version=e.layer.version)


def _plus(e: Expansion, x: str, values: Any) -> str:
    """Add constants, unless they are all 0."""
    return e.add("Add", x, e.constant(values)) if np.any(values) else x


def _tree_regressor(e: Expansion) -> tuple[str]:
    layer, attributes = e.layer, dict(e.layer.attributes)
    is_numbered, is_mean = layer.op == "TreeEnsemble", aggregate_of(layer) == "AVERAGE"
    dtype = (e.tensors[layer.inputs[0]].dtype if is_numbered else None) or np.float32
    if is_mean:
        del attributes["aggregate_function"]
    (y,) = _core(e, layer.op, _rows(e, dtype, np.float64), attributes)
    if is_mean:
        roots = layer.attributes["tree_roots" if is_numbered else "nodes_treeids"]
        y = e.add("Div", y, e.constant(len(roots if is_numbered else set(roots)), dtype))
    y = _plus(e, y, listed(layer, "base_values", float))
    return (_transformed(e, y, attributes.get("n_targets", 1), dtype),)


def _tree_classifier(e: Expansion) -> tuple[str, str]:
    layer, classes = e.layer, len(_labels(e.layer))
    base, voted = listed(layer, "base_values", float), np.unique(listed(layer, "class_ids"))
    has_one_score = classes == 2 and len(voted) == 1
    is_alone = has_one_score and voted[0] == 0 and len(base) < 2
    attributes = {n.replace("class_", "target_"): x for n, x in layer.attributes.items()}
    attributes["n_targets"] = 1 if is_alone else classes
    (y,) = _core(e, "TreeEnsembleRegressor", _rows(e, np.float32, np.float64), attributes)
    if not has_one_score:
        return _best_class(e, _plus(e, y, np.pad(base, (0, classes - len(base)))))
    # Weights that are never negative are taken for probabilities, and others for margins.
    total = float((listed(layer, "class_weights", float) >= 0).all())
    if is_alone:
        return _two_classes(e, _plus(e, y, base), total / 2, total)
    y = _plus(e, y, np.pad(base, (0, 2 - len(base))) * (np.arange(2) == voted[0]))
    score = e.add("Gather", y, e.constant(voted, np.int64), axis=1)
    return _label_above(e, score, total / 2), _transformed(e, y, 2)


def _linear(e: Expansion, columns: int) -> str:
    weights = listed(e.layer, "coefficients", np.float32).reshape(columns, -1)
    y = e.main("MatMul", _rows(e, np.float32), e.constant(weights.T))
    return _plus(e, y, listed(e.layer, "intercepts", np.float32))


def _linear_regressor(e: Expansion) -> tuple[str]:
    columns = e.layer.attributes.get("targets", 1)
    return (_transformed(e, _linear(e, columns), columns),)


def _linear_classifier(e: Expansion) -> tuple[str, str]:
    classes = len(_labels(e.layer))
    columns = len(e.layer.attributes.get("intercepts", ())) or classes
    y = _linear(e, columns)
    return _two_classes(e, y, 0, 1) if (columns, classes) == (1, 2) else _best_class(e, y)


def _svm_regressor(e: Expansion) -> tuple[str]:
    (y,) = _core(e, e.layer.op, _rows(e, np.float32), dict(e.layer.attributes))
    return (y,)


def _svm_classifier(e: Expansion) -> tuple[str, str]:
    classes, attributes = len(_labels(e.layer)), dict(e.layer.attributes)
    kept = {
        n: x for n, x in attributes.items() if n not in ("post_transform", "classlabels_strings")
    }
    kept["classlabels_ints"] = list(range(classes))
    places, y = e.append(
        e.layer.op, (_rows(e, np.float32),), kept, 2, domain=e.layer.domain, version=e.layer.version
    )
    return _label_at(e, places), _transformed(e, y, classes)


def _scaler(e: Expansion) -> tuple[str]:
    offset, scale = (listed(e.layer, name, np.float32) for name in ("offset", "scale"))
    x = e.layer.inputs[0]
    if e.tensors[x].dtype == np.float64:  # near a large offset, float32 would lose the difference
        centred = e.cast(e.add("Sub", x, e.constant(offset, np.float64)), np.float32)
    else:
        centred = _plus(e, e.cast(x, np.float32), -offset)
    return (e.main("Mul", centred, e.constant(scale)),)


def _normalizer(e: Expansion) -> tuple[str]:
    kinds = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}
    x, kind = e.cast(e.layer.inputs[0], np.float32), e.layer.attributes.get("norm", "MAX")
    if kind not in kinds:
        raise ValueError(f"there is no norm {kind!r}")
    norm = e.add(kinds[kind], x, e.constant([-1], np.int64))
    divisor = e.add("Where", e.add("Equal", norm, e.constant(0)), e.constant(1), norm)
    return (e.main("Div", x, divisor),)


def _like_input(e: Expansion, value: Any, dtype: Any = np.float32) -> str:
    return e.add("CastLike", e.constant(value, dtype), e.layer.inputs[0])


def _binarizer(e: Expansion) -> tuple[str]:
    x, threshold = e.layer.inputs[0], e.constant(e.layer.attributes.get("threshold", 0), np.float64)
    return (e.add("CastLike", e.main("Greater", e.cast(x, np.float64), threshold), x),)


def _imputer(e: Expansion) -> tuple[str]:
    x, get = e.layer.inputs[0], e.layer.attributes.get
    kind, dtype = ("float", np.float32) if get("imputed_value_floats") else ("int64", np.int64)
    replaced = get(f"replaced_value_{kind}", 0)
    values = e.layer.attributes[f"imputed_value_{kind}s"]
    if math.isnan(replaced):
        is_missing = e.add("IsNaN", x)
    else:
        is_missing = e.add("Equal", x, _like_input(e, replaced, dtype))
    return (e.main("Where", is_missing, _like_input(e, values, dtype), x),)


def _feature_extractor(e: Expansion) -> tuple[str]:
    x, indices = e.layer.inputs
    flat = e.add("Reshape", indices, e.constant([-1], np.int64))
    if e.tensors[x].rank == 1:
        x = e.add("Unsqueeze", x, e.constant([0], np.int64))
    return (e.main("Gather", x, flat, axis=-1),)


_EXPANSIONS: dict[str, Callable[[Expansion], tuple[str, ...]]] = {
    "ArrayFeatureExtractor": _feature_extractor,
    "Binarizer": _binarizer,
    "Imputer": _imputer,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "Normalizer": _normalizer,
    "Scaler": _scaler,
    "SVMClassifier": _svm_classifier,
    "SVMRegressor": _svm_regressor,
    "TreeEnsemble": _tree_regressor,
    "TreeEnsembleClassifier": _tree_classifier,
    "TreeEnsembleRegressor": _tree_regressor,
}


def expand_classical(layer: Layer, graph: Graph, tensors: dict[str, Tensor]) -> list[Layer]:
    """The layers that stand for a numeric `ai.onnx.ml` operator; any other as it is."""
    if layer.op not in _EXPANSIONS:
        return [layer]
    expansion = Expansion(layer, graph, tensors)
    try:
        layers = expansion.giving(*_EXPANSIONS[layer.op](expansion))
        for part in layers:
            if part.op.startswith("TreeEnsemble"):
                forest_of(part)
    except BAD_OPERAND_ERRORS as error:
        raise ModelError(f"{layer!r} has a missing or wrong operand: {one_line(error)}") from error
    return layers


def weights_in_attributes(graph: Graph) -> Iterator[np.ndarray[Any, Any]]:
    """The thresholds, coefficients and other real numbers of the `ai.onnx.ml` layers."""
    for layer in graph.layers:
        for value in layer.attributes.values() if layer.domain == "ai.onnx.ml" else ():
            if isinstance(value, np.ndarray):
                yield value
            elif isinstance(value, list) and value and isinstance(value[0], float):
                yield np.array(value, np.float32)
