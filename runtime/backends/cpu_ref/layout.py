"""The operators that split, repeat or rearrange a tensor, or make a regular one."""

import itertools
import math

import numpy as np
from onnx import helper

from ...graph import Layer, Tensor, operands
from ..layerwise import Workload
from .kernel import Array, Kernels, always, widened


def _split(layer: Layer) -> Workload:
    def run(*inputs: Array | None) -> tuple[Array, ...]:
        given = {
            n: Tensor.constant(x)
            for n, x in zip(layer.inputs, inputs, strict=True)
            if x is not None
        }
        ends = list(itertools.accumulate(operands.split_sizes(layer, given) or ()))
        return tuple(np.split(np.asarray(inputs[0]), ends[:-1], layer.attributes.get("axis", 0)))

    return run


def _tile(x: Array, repeats: Array) -> Array:
    if repeats.size != x.ndim:
        raise ValueError(f"{repeats.size} repeats do not suit a tensor of rank {x.ndim}")
    return np.tile(x, repeats.ravel().tolist())


def _trilu(layer: Layer) -> Workload:
    keep = np.triu if layer.attributes.get("upper", 1) else np.tril

    def run(x: Array, k: Array | None = None) -> Array:
        return keep(x, 0 if k is None else max(-x.shape[-2], min(k.item(), x.shape[-1])))

    return run


def _depth_to_space(layer: Layer) -> Workload:
    block, depth_first = layer.attributes["blocksize"], layer.attributes.get("mode") != "CRD"

    def run(x: Array) -> Array:
        n, channels, height, width = x.shape
        rest = channels // block**2
        split = (block, block, rest) if depth_first else (rest, block, block)
        order = (0, 3, 4, 1, 5, 2) if depth_first else (0, 1, 4, 2, 5, 3)
        y = x.reshape(n, *split, height, width).transpose(order)
        return y.reshape(n, rest, height * block, width * block)

    return run


def _space_to_depth(layer: Layer) -> Workload:
    block, depth_first = layer.attributes["blocksize"], layer.attributes.get("mode") != "CRD"

    def run(x: Array) -> Array:
        (n, channels), height, width = x.shape[:2], x.shape[2] // block, x.shape[3] // block
        order = (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4)
        y = x.reshape(n, channels, height, block, width, block).transpose(order)
        return y.reshape(n, channels * block**2, height, width)

    return run


def _centre_crop_pad(layer: Layer) -> Workload:
    def run(x: Array, sizes: Array) -> Array:
        shape = list(x.shape)
        axes = operands.axes_of(layer.attributes.get("axes") or range(x.ndim), x.ndim)
        for axis, size in zip(axes, sizes.tolist(), strict=True):
            shape[axis] = size
        y, shared = np.zeros(shape, x.dtype), list(map(min, shape, x.shape))
        source, target = (
            tuple(slice((n - m) // 2, (n - m) // 2 + m) for n, m in zip(of, shared, strict=True))
            for of in (x.shape, shape)
        )
        y[target] = x[source]
        return y

    return run


def _range(start: Array, limit: Array, delta: Array) -> Array:
    first, end, step = (x.item() for x in (start, limit, delta))
    if not step:
        raise ValueError("delta is 0")
    count = -((first - end) // step) if isinstance(step, int) else math.ceil((end - first) / step)
    kind = widened(start).dtype
    return np.asarray(np.arange(max(count, 0), dtype=kind) * step + first, start.dtype)


def _eye_like(layer: Layer) -> Workload:
    get = layer.attributes.get
    dtype = helper.tensor_dtype_to_np_dtype(get("dtype", 0)) if get("dtype") else None
    return lambda x: np.eye(
        x.shape[0], x.shape[1], get("k", 0), x.dtype if dtype is None else dtype
    )


KERNELS: Kernels = {
    "CenterCropPad": _centre_crop_pad,
    "DepthToSpace": _depth_to_space,
    "EyeLike": _eye_like,
    "Range": always(_range),
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Tile": always(_tile),
    "Trilu": _trilu,
}
