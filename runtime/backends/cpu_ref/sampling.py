"""The operators that read an image between its pixels: Resize, GridSample and AffineGrid."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph import Layer
from ...graph.resampling import ResizedAxis, cubic_weights, resized_axes
from ..layerwise import Workload
from .kernel import Array, Kernels, widened

Taps = list[tuple[Array, Array]]
"""For one axis, the pixels that each point mixes and their weights. Any pixel may be outside."""

FAR = 1 << 24
"""Coordinates are held within this, so that they can become integers."""


def _resize(layer: Layer) -> Workload:
    get = layer.attributes.get

    def run(x: Array, *operands: Array | None) -> Array:
        axes = resized_axes(layer, x.shape, *(*operands, None, None, None)[:3])
        if not all(axis.new for axis in axes):
            return np.empty([axis.new for axis in axes], x.dtype)
        changed = [(i, axis) for i, axis in enumerate(axes) if not axis.is_unchanged]
        is_nearest = get("mode", "nearest") == "nearest"
        y = x if is_nearest else widened(x)
        # The last axis is the slow one to pick along, so it goes while the image is smallest.
        for i, axis in sorted(changed, key=lambda x: (x[1].scale > 1, x[0] * (1 - x[1].scale))):
            y = y.take(axis.nearest(), i) if is_nearest else _interpolated(y, i, axis)
        if y.dtype.kind == "f" and x.dtype.kind in "iu":
            y = np.rint(y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        if get("coordinate_transformation_mode") == "tf_crop_and_resize":
            for i, axis in changed:
                outside = (axis.places() < 0) | (axis.places() > axis.old - 1)
                np.moveaxis(y, i, 0)[outside] = get("extrapolation_value", 0.0)
        return y.astype(x.dtype, copy=False)

    return run


def _interpolated(x: Array, place: int, axis: ResizedAxis) -> Array:
    picks, shares = axis.taps()
    dtype = np.promote_types(x.dtype, np.float32)
    weights = shares.T.astype(dtype).reshape(-1, axis.new, *[1] * (x.ndim - 1 - place))
    y: Array = x.take(picks[:, 0], place) * weights[0]
    for pick, weight in zip(picks.T[1:], weights[1:], strict=True):
        y += x.take(pick, place) * weight
    return y


def linear_taps(places: Array) -> Taps:
    low = np.floor(places)
    return [(low.astype(np.intp), 1 - (places - low)), (low.astype(np.intp) + 1, places - low)]


def _cubic_taps(places: Array) -> Taps:
    low = np.floor(places)
    return [(low.astype(np.intp) + i, cubic_weights(abs(places - low - i))) for i in range(-1, 3)]


def _nearest_taps(places: Array) -> Taps:
    return [(np.rint(places).astype(np.intp), np.ones_like(places))]


def sampled(pixels: Array, images: Array, taps: Sequence[Taps]) -> Array:
    """Mix `pixels` [images, sizes..., channels] at some points, as [points..., channels].

    `images` says which image each point is in. What lies outside the image counts as zero.
    """
    sizes, channels = pixels.shape[1:-1], pixels.shape[-1]
    table = np.zeros((math.prod(pixels.shape[:-1]) + 1, channels), pixels.dtype)
    table[:-1].reshape(pixels.shape)[...] = pixels
    outside, steps = len(table) - 1, []
    for axis, (size, each) in enumerate(zip(sizes, taps, strict=True)):
        stride = math.prod(sizes[axis + 1 :])
        steps.append([(np.where((i >= 0) & (i < size), i * stride, outside), w) for i, w in each])
    total: Any = 0
    for corner in itertools.product(*steps):
        rows = sum((row for row, _ in corner), images * math.prod(sizes))
        values = table.take(rows, 0, mode="clip")
        values *= np.asarray(math.prod(weight for _, weight in corner))[..., None]
        total += values
    return np.asarray(total)


def _reflected(places: Array, low: float, high: float) -> Any:
    span = high - low
    return high - abs(abs(places - low) % (2 * span) - span) if span else np.zeros_like(places)


def _grid_taps(layer: Layer, grid: Array, size: int) -> Taps:
    """The taps along one axis, for coordinates that run from -1 to 1."""
    get = layer.attributes.get
    mode = get("mode", "linear")
    padding = get("padding_mode", "zeros")
    corners = get("align_corners")
    taps_at = {"nearest": _nearest_taps, "linear": linear_taps, "cubic": _cubic_taps}.get(mode)
    if taps_at is None or padding not in ("zeros", "border", "reflection"):
        raise ValueError(f"there is no mode {mode!r} with padding {padding!r}")
    places = (grid + 1) / 2 * (size - 1) if corners else ((grid + 1) * size - 1) / 2
    taps = taps_at(np.fmin(np.fmax(places, -FAR), FAR))
    if padding == "border":
        return [(i.clip(0, size - 1), weight) for i, weight in taps]
    if padding == "reflection":
        ends = (0, size - 1) if corners else (-0.5, size - 0.5)
        return [(_reflected(i, *ends).astype(np.intp), weight) for i, weight in taps]
    return taps


def _grid_sample(layer: Layer) -> Workload:
    def run(x: Array, grid: Array) -> Array:
        if (grid.ndim, len(grid), grid.shape[-1]) != (x.ndim, len(x), x.ndim - 2):
            raise ValueError(f"a grid of {grid.shape} does not suit an input of {x.shape}")
        pixels = np.moveaxis(x.astype(np.promote_types(x.dtype, np.float32), copy=False), 1, -1)
        taps = [_grid_taps(layer, widened(grid[..., -1 - i]), n) for i, n in enumerate(x.shape[2:])]
        y = sampled(pixels, np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 2)), taps)
        return np.moveaxis(y, -1, 1).astype(x.dtype, copy=False)

    return run


def _affine_grid(layer: Layer) -> Workload:
    def run(theta: Array, size: Array) -> Array:
        sizes, corners = size.tolist()[2:], layer.attributes.get("align_corners")
        lines = [
            np.linspace(-1, 1, n) if corners else (2 * np.arange(n) + 1) / n - 1 for n in sizes
        ]
        points = np.ones((*sizes, len(sizes) + 1), widened(theta).dtype)
        for i, line in enumerate(np.meshgrid(*lines, indexing="ij", sparse=True)[::-1]):
            points[..., i] = line
        y = points.reshape(-1, len(sizes) + 1) @ widened(theta).mT
        return np.asarray(y.reshape(len(theta), *sizes, len(sizes)), theta.dtype)

    return run


KERNELS: Kernels = {
    "AffineGrid": _affine_grid,
    "GridSample": _grid_sample,
    "Resize": _resize,
}
