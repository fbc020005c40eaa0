"""GridSample and RoiAlign, on images with their channels innermost."""

import itertools
from functools import reduce
from typing import NamedTuple

from ....limits import MAX_REGION_SAMPLES
from ..jit import FLOAT32, INT64, Code, Float, Int, Value, Words, fma, kernel, where

_FAR = float(1 << 24)
"""Coordinates are held within this, so that they can become integers."""
_CUBIC = -0.75


class _Tap(NamedTuple):
    """One pixel along one axis, which may be outside the image."""

    pixel: Value
    weight: Value


def _taps(place: Value, mode: str) -> list[_Tap]:
    if mode == "nearest":
        return [_Tap(place.intrinsic("rint").to(INT64), place.like(1))]
    low = place.intrinsic("floor")
    part, first = place - low, low.to(INT64)
    if mode == "linear":
        return [_Tap(first, 1 - part), _Tap(first + 1, part)]
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (part, 1 - part)]
    far = [_CUBIC * (((d - 5) * d + 8) * d - 4) for d in (part + 1, 2 - part)]
    return [_Tap(first + i, weight) for i, weight in enumerate((far[0], *near, far[1]), -1)]


def _reflected(pixel: Value, size: Value, corners: bool) -> Value:
    """Mirror about the outer pixels' centres, or without `corners` about their outer edges."""
    period = (2 * size - 2).at_least(1) if corners else 2 * size
    turned = (abs(pixel) if corners else where(pixel < 0, ~pixel, pixel)) % period
    return where(turned < size, turned, period - turned - (0 if corners else 1))


@kernel
def grid_sample(
    k: Code,
    x: Int,
    image_stride: Int,
    axes: Words,
    channels: Int,
    zeros: Int,
    grid: Int,
    points: Int,
    out: Int,
    *,
    rank: int,
    mode: str,
    padding: str,
    corners: bool,
    lanes: int,
) -> None:
    """A task is (image, point). `axes` has a size and a stride for each coordinate."""
    sizes, strides = ([axes[2 * axis + i] for axis in range(rank)] for i in (0, 1))
    for image, chosen in k.grouped_tasks(points):
        for point in (image * points + i for i in chosen):
            along = []
            for axis, size in enumerate(sizes):
                unit, span = k.load(grid, offset=(point * rank + axis) * 4) + 1, size.to(FLOAT32)
                place = unit / 2 * (span - 1) if corners else (unit * span - 1) / 2
                taps = _taps(where(place > -_FAR, place.at_most(_FAR), -_FAR), mode)
                if padding == "border":
                    taps = [_Tap(i.clip(0, size - 1), weight) for i, weight in taps]
                elif padding == "reflection":
                    taps = [_Tap(_reflected(i, size, corners), weight) for i, weight in taps]
                along.append(taps)
            terms = []
            for corner in itertools.product(*along):
                pixel, inside = x + image * image_stride, k.constant(1) > 0
                for (i, _), size, stride in zip(corner, sizes, strides, strict=True):
                    pixel, inside = pixel + i * stride, inside & (i >= 0) & (i < size)
                weight = reduce(Value.__mul__, (tap.weight for tap in corner))
                terms.append((where(inside, pixel, zeros), weight))
            for part in k.spans(channels, lanes):
                total = part.load(terms[0][0]) * terms[0][1]
                for pixel, weight in terms[1:]:
                    total = fma(part.load(pixel), weight, total)
                part.store(out + point * channels * 4, total)


class _Side(NamedTuple):
    """A region along one axis of an image."""

    start: Value
    bin: Value
    samples: Value
    """In each bin."""
    size: Value

    def taps(self, bin_index: Value, sample: Value) -> tuple[list[_Tap], Value]:
        """A sample's two pixels, and whether it is near enough to the image to count."""
        offset = (sample.to(FLOAT32) + 0.5) * self.bin / self.samples.to(FLOAT32)
        place, end = self.start + bin_index.to(FLOAT32) * self.bin + offset, self.size.to(FLOAT32)
        inside = (place >= -1) & (place <= end)
        taps = _taps(where(inside, place, 0).clip(0, end - 1), "linear")
        return [_Tap(i.at_most(self.size - 1), weight) for i, weight in taps], inside


@kernel
def roi_align(
    k: Code,
    x: Int,
    shape: Words,
    strides: Words,
    zeros: Int,
    rois: Int,
    indices: Int,
    bins: Words,
    ratio: Int,
    scale: Float,
    out: Int,
    *,
    centred: bool,
    largest: bool,
) -> None:
    """A task is (region, row of bins). `shape` is [images, rows, columns, channels]."""
    channels = shape[3]
    for region, rows in k.grouped_tasks(bins[0]):
        image, sides = k.load(indices, INT64, offset=region * 8), []
        k.fail_if((image < 0) | (image >= shape[0]))
        for axis in (0, 1):
            start, end = (
                k.load(rois, offset=(region * 4 + i - axis) * 4) * scale - 0.5 * centred
                for i in (1, 3)
            )
            step = (end - start if centred else (end - start).at_least(1)) / bins[axis].to(FLOAT32)
            count = where(ratio > 0, ratio.to(FLOAT32), step.intrinsic("ceil"))
            k.fail_if(~(count <= MAX_REGION_SAMPLES))
            sides.append(_Side(start, step, count.at_least(0).to(INT64), shape[axis + 1]))
        down, across = sides
        samples = down.samples * across.samples
        share = k.constant(1, FLOAT32) if largest else 1 / samples.to(FLOAT32)
        first = where(samples > 0, k.constant(-float("inf") if largest else 0, FLOAT32), 0)
        for row in rows:
            for column in k.range(0, bins[1]):
                target = out + ((region * bins[0] + row) * bins[1] + column) * channels * 4
                for part in k.spans(channels):
                    part.store(target, first)
                for i in k.range(0, down.samples):
                    vertical, in_rows = down.taps(row, i)
                    for j in k.range(0, across.samples):
                        horizontal, in_columns = across.taps(column, j)
                        terms = []
                        for a, b in itertools.product(vertical, horizontal):
                            pixel = image * strides[0] + a.pixel * strides[1] + b.pixel * strides[2]
                            pixel = where(in_rows & in_columns, x + pixel, zeros)
                            terms.append((pixel, a.weight * b.weight * share))
                        for part in k.spans(channels):
                            values = [part.load(pixel) * weight for pixel, weight in terms]
                            combine = Value.at_least if largest else Value.__add__
                            part.store(target, reduce(combine, [*values, part.load(target)]))
