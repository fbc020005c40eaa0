"""The operators of detectors that pool over regions, or convolve at shifted places."""

import itertools
import math

import numpy as np

from ...graph import Layer, Window
from ...limits import MAX_REGION_SAMPLES
from ..layerwise import Workload
from .kernel import Array, Kernels, widened
from .sampling import FAR, linear_taps, sampled


def _bin_taps(start: float, length: float, bins: int, ratio: int, size: int) -> tuple[Array, Array]:
    """RoiAlign's pixels and weights along one axis: both [bins, samples, 2]."""
    step = length / bins
    count = ratio if ratio > 0 else np.ceil(step)
    if not count <= MAX_REGION_SAMPLES:
        raise ValueError(f"a region needs more than {MAX_REGION_SAMPLES} samples along a bin")
    kind = np.result_type(step)
    bin_starts = start + np.arange(bins, dtype=kind)[:, None] * step
    places = bin_starts + (np.arange(max(0, count), dtype=kind) + 0.5) * step / kind.type(count)
    inside = (places >= -1) & (places <= size)
    picks, shares = zip(*linear_taps(np.where(inside, places, 0).clip(0, size - 1)), strict=True)
    return np.stack(picks, -1).clip(0, size - 1), np.stack(shares, -1) * inside[..., None]


def _averaging_matrix(picks: Array, shares: Array) -> tuple[slice, Array]:
    """The span of pixels that the bins touch, and each bin's mean weight for each of them."""
    first, end = picks.min(), picks.max() + 1
    matrix = np.zeros((len(picks), end - first), shares.dtype)
    np.add.at(matrix, (np.arange(len(picks))[:, None, None], picks - first), shares)
    return slice(first, end), matrix / picks.shape[1]


def _image_of(images: Array, index: float) -> Array:
    if not 0 <= index < len(images):
        raise IndexError(f"index {index} is out of range for a size of {len(images)}")
    return np.asarray(images[int(index)])


def _roi_align(layer: Layer) -> Workload:
    get = layer.attributes.get
    bins, ratio = (get("output_height", 1), get("output_width", 1)), get("sampling_ratio", 0)
    is_centred = get("coordinate_transformation_mode", "half_pixel") == "half_pixel"

    def run(x: Array, rois: Array, indices: Array) -> Array:
        pixels = np.ascontiguousarray(np.moveaxis(widened(x), 1, -1))
        y = np.zeros((len(rois), *bins, x.shape[1]), pixels.dtype)
        corners = widened(rois)[:, ::-1] * get("spatial_scale", 1.0) - 0.5 * is_centred
        starts, lengths = corners[:, 2:], corners[:, :2] - corners[:, 2:]
        lengths = lengths if is_centred else np.maximum(lengths, 1)
        for out, start, length, index in zip(y, starts, lengths, indices, strict=True):
            image = _image_of(pixels, index)
            down, across = map(_bin_taps, start, length, bins, (ratio, ratio), x.shape[2:])
            if not (down[0].size and across[0].size and image.size):
                continue
            if get("mode", "avg") == "max":  # of the weighted pixels, not of their sums
                for row, picks, shares in zip(out, *down, strict=True):
                    lines = image[picks.ravel()] * shares.reshape(-1, 1, 1)
                    row[...] = (lines.max(0)[across[0]] * across[1][..., None]).max((1, 2))
            else:
                (rows, vertical), (columns, horizontal) = (
                    _averaging_matrix(*taps) for taps in (down, across)
                )
                out[...] = np.tensordot(vertical, horizontal @ image[rows, columns], 1)
        return np.moveaxis(y, -1, 1).astype(x.dtype, copy=False)

    return run


def _max_roi_pool(layer: Layer) -> Workload:
    bins, scale = layer.attributes["pooled_shape"], layer.attributes.get("spatial_scale", 1.0)

    def spans(first: int, last: int, count: int, size: int) -> list[slice]:
        edges = np.arange(count + 1, dtype="f") * (np.float32(max(last - first + 1, 1)) / count)
        starts, ends = ((x + first).clip(0, size) for x in (np.floor(edges), np.ceil(edges)))
        return list(map(slice, starts[:-1].astype(int), ends[1:].astype(int)))

    def run(x: Array, rois: Array) -> Array:
        pixels = np.ascontiguousarray(np.moveaxis(x, 1, -1))
        y, scaled = np.zeros((len(rois), *bins, x.shape[1]), x.dtype), widened(rois)[:, 1:] * scale
        corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int).tolist()
        for out, index, (left, top, right, bottom) in zip(y, rois[:, 0], corners, strict=True):
            image, columns = _image_of(pixels, index), spans(left, right, bins[1], x.shape[3])
            for i, rows in enumerate(spans(top, bottom, bins[0], x.shape[2])):
                for j, span in enumerate(columns):
                    if (part := image[rows, span]).size:
                        out[i, j] = part.max((0, 1))
        return np.moveaxis(y, -1, 1)

    return run


def _deformable(layer: Layer) -> Workload:
    groups, shifts = layer.attributes.get("group", 1), layer.attributes.get("offset_group", 1)

    def run(x: Array, w: Array, offsets: Array, *optional: Array | None) -> Array:
        (bias, mask), (batch, channels, *sizes) = (*optional, None, None)[:2], x.shape
        window, taps = Window.of(layer, x.shape[2:], w.shape[2:]), math.prod(w.shape[2:])
        planes = widened(x).reshape(batch * shifts, channels // shifts, *sizes)
        moves = widened(offsets).reshape(len(planes), taps, len(sizes), *window.output)
        images = np.arange(len(planes)).reshape(-1, *[1] * (len(sizes) + 1))
        grids = np.indices(window.output, sparse=True)
        corners = np.array(list(itertools.product(*map(range, window.kernel))))
        along = []
        for i, grid in enumerate(grids):
            reach = corners[:, i].reshape(-1, *[1] * len(sizes)) * window.dilations[i]
            regular = (grid * window.strides[i] - window.before[i] + reach).astype(moves.dtype)
            along.append(linear_taps(np.fmin(np.fmax(regular + moves[:, :, i], -FAR), FAR)))
        values = sampled(np.moveaxis(planes, 1, -1), images, along)
        if mask is not None:
            values *= mask.reshape(*values.shape[:-1], 1)
        depth, positions = channels // groups * taps, math.prod(window.output)
        columns = np.moveaxis(values, -1, 1).reshape(batch, groups, depth, positions)
        y = widened(w).reshape(groups, len(w) // groups, depth) @ columns
        y = y.reshape(batch, len(w), *window.output)
        return np.asarray(y if bias is None else y + bias.reshape(-1, *[1] * len(sizes)), x.dtype)

    return run


KERNELS: Kernels = {
    "DeformConv": _deformable,
    "MaxRoiPool": _max_roi_pool,
    "RoiAlign": _roi_align,
}
