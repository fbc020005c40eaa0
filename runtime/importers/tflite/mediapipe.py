"""Import rules for MediaPipe's custom operators."""

import itertools
import math
from typing import Any

import numpy as np

from .node import Node, Rule
from .translation import CHANNELS_FIRST

_SAME = 1
_POOL_FIELDS = (
    "Padding",
    "StrideW",
    "StrideH",
    "FilterWidth",
    "FilterHeight",
    "FusedActivationFunction",
)
_MOST_TAPS = 64


def _read_fields(node: Node, *names: str) -> None:
    """Read options that are a C structure of 32-bit integers, as MediaPipe's oldest ones are."""
    words = np.frombuffer(node.option("Custom", b""), "<i4", len(names))
    node.options |= dict(zip(names, words.tolist(), strict=True))


def _pairs(node: Node, name: str, *axes: str) -> list[int]:
    return [node.option(name + axis) for axis in axes]


def _transposed_convolution(node: Node) -> None:
    _read_fields(node, *_POOL_FIELDS[:3])
    strides, cut = _pairs(node, "Stride", *"HW"), [0, 0]
    if node.option("Padding") == _SAME:
        cut = [max(0, node.size(1, 1 + axis) - strides[axis]) for axis in range(2)]
    pads = [*(size // 2 for size in cut), *(size - size // 2 for size in cut)]
    inputs = node.real(0, CHANNELS_FIRST), node.real(1, (3, 0, 1, 2)), node.real(2)
    node.finish(node.main("ConvTranspose", *inputs, strides=strides, pads=pads), CHANNELS_FIRST)


def _window(node: Node) -> tuple[list[int], list[int]]:
    """The kernel's sizes and the strides."""
    _read_fields(node, *_POOL_FIELDS)
    kernel = _pairs(node, "Filter", "Height", "Width")
    if min(kernel) < 1 or math.prod(kernel) > _MOST_TAPS:
        raise NotImplementedError(f"a window of {kernel}, outside 1 to {_MOST_TAPS} pixels")
    return kernel, _pairs(node, "Stride", *"HW")


def _pool_with_places(node: Node) -> None:
    """Import MaxPoolingWithArgmax2D. A place is the number of a tap in its window, plus 0.1."""
    (kernel, strides), x = _window(node), node.real(0, CHANNELS_FIRST)
    mode = "SAME_UPPER" if node.option("Padding") == _SAME else "VALID"
    y = node.main("MaxPool", x, kernel_shape=kernel, strides=strides, auto_pad=mode)
    spans = (np.array(node.shape_of(y)[2:], np.int64) - 1) * strides + 1
    extra = np.maximum(0, spans - 1 + kernel - [node.size(0, 1), node.size(0, 2)])
    if extra.any():
        x = node.helper("Pad", x, [*extra // 2, *extra - extra // 2], -np.inf, [2, 3])
    places = node.constant(0.1)
    for tap, start in reversed(list(enumerate(itertools.product(*map(range, kernel))))):
        seen = node.helper("Slice", x, start, spans + start, [2, 3], strides)
        places = node.helper("Where", node.helper("Equal", seen, y), tap + 0.1, places)
    node.finish(y, CHANNELS_FIRST)
    node.set_output(places, CHANNELS_FIRST, slot=1)


def _unpool(node: Node) -> None:
    (height, width), strides = _window(node)
    if strides != [height, width]:
        raise NotImplementedError("strides other than the window's size")
    x, places = (node.helper("Unsqueeze", node.real(i, CHANNELS_FIRST), [3, 5]) for i in range(2))
    taps = np.arange(height * width, dtype=np.float32).reshape(height, 1, width)
    y = node.main("Where", node.helper("Equal", node.helper("Floor", places), taps), x, 0.0)
    sizes = [0, 0, height * node.size(0, 1), width * node.size(0, 2)]
    node.set_output(node.helper("Reshape", y, sizes), CHANNELS_FIRST)


def _version_2(node: Node, slot: int) -> dict[str, Any]:
    """The options of a transform. Version 1 had a fourth axis on its landmarks and matrices."""
    if len(node.shape(slot)) != 3:
        raise NotImplementedError("any but version 2 of this operator")
    return node.custom_options()


def _affine(node: Node, points: Any, slot: int) -> str:
    """Points [..., (x, y)] through the 4 by 4 matrix in an input."""
    rows = node.helper("Slice", node.helper("Reshape", node.real(slot), [4, 4]), [0], [2])
    columns = node.helper("Transpose", rows)
    turned = node.helper("MatMul", points, node.helper("Slice", columns, [0], [2]))
    return node.helper("Add", turned, node.helper("Gather", columns, np.int64(3)))


def _transform_landmarks(node: Node) -> None:
    _version_2(node, 0)
    y = _affine(node, node.helper("Slice", node.real(0), [0], [2], [2]), 1)
    node.finish(node.main("Concat", y, node.helper("Slice", node.real(0), [2], [3], [2]), axis=2))


def _transform_image(node: Node) -> None:
    """Import TransformTensorBilinear. What falls outside the outer pixels' centres is 0."""
    option = _version_2(node, 1)
    height, width = option["output_height"], option["output_width"]
    node.translation.reader.charge_bytes(32 * abs(height * width))
    centres = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)[None] + 0.5
    places = node.helper("Sub", _affine(node, centres.astype(np.float32), 1), 0.5)
    middle = np.array([node.size(0, 2) - 1, node.size(0, 1) - 1], np.float32) / 2
    grid = node.helper("Div", node.helper("Sub", places, middle), middle)
    y = node.main("GridSample", node.real(0, CHANNELS_FIRST), grid, align_corners=1)
    reach = node.helper("ReduceMax", node.helper("Abs", grid), [3], keepdims=0)
    node.finish(node.helper("Where", node.helper("Greater", reach, 1.0), 0.0, y), CHANNELS_FIRST)


def _rotation(cosine: Any, sine: Any) -> Any:
    """The matrix that turns a row (x, y) by an angle."""
    return np.array([[cosine, sine], [-sine, cosine]], np.float32)


def _matrix_of_landmarks(node: Node) -> None:
    """Import Landmarks2TransformMatrix: from the pixels of a crop to those of the image.

    The crop is turned so that two landmarks lie at a given angle, and bounds some others.
    """
    option, helper = _version_2(node, 0), node.helper
    points = helper("Slice", helper("Reshape", node.real(0), [-1, 3]), [0], [2], [1])
    left, right = (
        helper("Gather", points, [option[f"{x}_rotation_idx"]]) for x in ("left", "right")
    )
    target = -option["target_rotation_radians"]
    way = helper(
        "MatMul", helper("Sub", right, left), _rotation(math.cos(target), math.sin(target))
    )
    way = helper("LpNormalization", way)
    axes = helper("Concat", way, helper("MatMul", way, _rotation(0, 1)), axis=0)  # of the crop
    turned = helper("Gemm", helper("Gather", points, option["subset_idxs"]), axes, transB=1)
    low, high = (helper(op, turned, [0]) for op in ("ReduceMin", "ReduceMax"))
    size = np.array([option["output_width"], option["output_height"]], np.float32)
    zoom = np.array([option["scale_x"], option["scale_y"]], np.float32) / size
    steps = helper("Mul", helper("Sub", high, low), zoom)
    corner = helper(
        "Sub", helper("Mul", helper("Add", low, high), 0.5), helper("Mul", steps, size / 2)
    )
    columns = helper("Mul", helper("Transpose", steps), axes), np.zeros((1, 2), np.float32)
    top = helper("Transpose", helper("Concat", *columns, helper("MatMul", corner, axes), axis=0))
    y = node.main("Concat", top, np.eye(4, dtype=np.float32)[2:], axis=0)
    node.finish(helper("Unsqueeze", y, [0]))


RULES: dict[str, Rule] = {
    "custom Convolution2DTransposeBias": _transposed_convolution,
    "custom MaxPoolingWithArgmax2D": _pool_with_places,
    "custom MaxUnpooling2D": _unpool,
    "custom Landmarks2TransformMatrix": _matrix_of_landmarks,
    "custom TransformLandmarks": _transform_landmarks,
    "custom TransformTensorBilinear": _transform_image,
}
