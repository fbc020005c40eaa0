"""The random operators. A seeded one gives the same series of draws in every plan of it."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ...graph import Layer
from ..layerwise import Workload
from .kernel import Array, Kernels


def _generator(layer: Layer) -> np.random.Generator:
    seed = layer.attributes.get("seed")
    return np.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))


def _dtype(layer: Layer, like: Array | None, usual: int = TensorProto.FLOAT) -> Any:
    if like is not None and "dtype" not in layer.attributes:
        return like.dtype
    return helper.tensor_dtype_to_np_dtype(layer.attributes.get("dtype", usual))


def _noise(layer: Layer) -> Workload:
    """The kernel of RandomNormal, RandomUniform and their Like forms."""
    get, rng = layer.attributes.get, _generator(layer)

    def run(like: Array | None = None) -> Array:
        shape, dtype = get("shape", ()) if like is None else like.shape, _dtype(layer, like)
        drawn: Any = np.float64 if dtype == np.float64 else np.float32
        if "Normal" in layer.op:
            y = rng.standard_normal(shape, drawn) * get("scale", 1.0) + get("mean", 0.0)
        else:
            y = rng.random(shape, drawn) * (get("high", 1.0) - get("low", 0.0)) + get("low", 0.0)
        return np.asarray(y, dtype)

    return run


def _bernoulli(layer: Layer) -> Workload:
    rng = _generator(layer)
    return lambda x: np.asarray(rng.random(x.shape) < x, _dtype(layer, x))


def _multinomial(layer: Layer) -> Workload:
    rng, count = _generator(layer), layer.attributes.get("sample_size", 1)

    def run(logits: Array) -> Array:
        totals = np.exp(logits.astype(np.float64) - logits.max(1, keepdims=True)).cumsum(1)
        picks = [row[:-1].searchsorted(rng.random(count) * row[-1], "right") for row in totals]
        return np.array(picks, _dtype(layer, None, TensorProto.INT32)).reshape(len(logits), count)

    return run


def _dropout(layer: Layer) -> Workload:
    # The Mersenne Twister, as ONNX's own tests fix the draws of a seeded Dropout.
    seed, wants_mask = layer.attributes.get("seed"), len(layer.outputs) > 1

    def run(x: Array, ratio: Array | None = None, training: Array | None = None) -> Any:
        if training is None or not training.item():
            return (x, np.ones(x.shape, bool)) if wants_mask else x
        share = 0.5 if ratio is None else ratio.item()
        kept = np.random.RandomState(seed).uniform(size=x.shape) >= share
        return np.asarray(x * kept / (1 - share), x.dtype), kept

    return run


KERNELS: Kernels = {
    **{f"Random{kind}{like}": _noise for kind in ("Normal", "Uniform") for like in ("", "Like")},
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
}
