"""Import rules for pooling, resizing and the other image operators without weights."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .node import Node, Rule
from .translation import CHANNELS_FIRST


def padding(node: Node) -> str:
    """ONNX's `auto_pad`. TFLite's SAME puts the odd row and column at the end."""
    if (code := node.option("Padding")) not in (0, 1):
        raise ValueError(f"there is no padding number {code}")
    return "VALID" if code else "SAME_UPPER"


def strides(node: Node) -> list[int]:
    return [node.option("StrideH"), node.option("StrideW")]


def _window(node: Node) -> dict[str, Any]:
    kernel = [node.option("FilterHeight"), node.option("FilterWidth")]
    return {"kernel_shape": kernel, "strides": strides(node), "auto_pad": padding(node)}


def _on_one_scale(node: Node) -> str:
    """Dequantise the input with the output's scale: pools and resizing use the stored values."""
    y = node.outputs[0]
    return node.dequantised(node.stored(0, CHANNELS_FIRST), y.quantization, y.dtype)


def _pool(op: str, node: Node) -> None:
    node.finish(node.main(op, _on_one_scale(node), **_window(node)), CHANNELS_FIRST)


def _l2_pool(node: Node) -> None:
    x = node.real(0, CHANNELS_FIRST)
    mean = node.main("AveragePool", node.helper("Mul", x, x), **_window(node))
    node.finish(node.helper("Sqrt", mean), CHANNELS_FIRST)


def _resize(node: Node, x: str, **attributes: str) -> str:
    mode = "align_corners" if node.option("AlignCorners") else "asymmetric"
    mode = "half_pixel" if node.option("HalfPixelCenters") else mode
    attributes["coordinate_transformation_mode"] = mode
    return node.main("Resize", x, "", "", node.indices(1), axes=[2, 3], **attributes)


def _bilinear(node: Node) -> None:
    node.finish(_resize(node, _on_one_scale(node), mode="linear"), CHANNELS_FIRST)


def _nearest(node: Node) -> None:
    x, sizes = node.stored(0, CHANNELS_FIRST), node.shape(0)[1:3]
    if node.value(1) is not None and all(isinstance(size, int) for size in sizes):
        pairs = list(zip(sizes, node.integers(1), strict=True))
        # Unless every pixel is simply repeated, float32 rounding decides between neighbours.
        if node.option("AlignCorners") or any(wanted % size for size, wanted in pairs):
            x = node.helper("Gather", x, _neighbours(node, *pairs[0]), axis=2)
            node.set_output(
                node.main("Gather", x, _neighbours(node, *pairs[1]), axis=3), CHANNELS_FIRST
            )
            return
    rounds = node.option("AlignCorners") or node.option("HalfPixelCenters")
    mode = "round_prefer_ceil" if rounds else "floor"
    node.set_output(_resize(node, x, mode="nearest", nearest_mode=mode), CHANNELS_FIRST)


def _neighbours(node: Node, size: int, wanted: int) -> NDArray[np.int64]:
    """The source index of each output pixel along one axis, rounded as LiteRT does."""
    if not 0 < wanted <= 1 << 20:
        raise ValueError(f"an image cannot be resized to {wanted} pixels")
    corners = bool(node.option("AlignCorners"))
    less = corners and wanted > 1
    places = np.arange(wanted, dtype=np.float32) + np.float32(node.option("HalfPixelCenters") / 2)
    places *= np.float32(size - less) / np.float32(wanted - less)
    return np.minimum((places.astype(np.float64) + corners / 2).astype(np.int64), size - 1)


def _blocks(op: str, node: Node) -> None:
    y = node.main(op, node.stored(0, CHANNELS_FIRST), blocksize=node.option("BlockSize"))
    node.set_output(y, CHANNELS_FIRST)


def _space_to_batch(node: Node) -> None:
    blocks, pads = node.integers(1), node.integers(2)
    axes, quantization = range(1, len(blocks) + 1), node.input(0).quantization
    fill = np.array(quantization.zero_point if quantization else 0, node.input(0).dtype)
    x = node.helper("Pad", node.stored(0), [0, *pads[::2], 0, 0, *pads[1::2], 0], fill)
    counts = [(node.size(0, i) + sum(pads[2 * i - 2 : 2 * i])) // blocks[i - 1] for i in axes]
    cut = [size for pair in zip(counts, blocks, strict=True) for size in pair]
    x = node.helper("Reshape", x, [0, *cut, node.size(0, -1)])
    perm = [*(2 * i for i in axes), 0, *(2 * i - 1 for i in axes), len(cut) + 1]
    y = node.main("Transpose", x, perm=perm)
    node.set_output(node.helper("Reshape", y, [-1, *counts, node.size(0, -1)]))


def _batch_to_space(node: Node) -> None:
    blocks, crops = node.integers(1), node.integers(2)
    n, sizes = len(blocks), [node.size(0, i + 1) for i in range(len(blocks) + 1)]
    x = node.helper("Reshape", node.stored(0), [*blocks, -1, *sizes])
    perm = [n, *(axis for i in range(n) for axis in (n + 1 + i, i)), 2 * n + 1]
    whole = np.multiply(sizes[:-1], blocks)
    y = node.helper("Reshape", node.main("Transpose", x, perm=perm), [-1, *whole, sizes[-1]])
    node.set_output(node.helper("Slice", y, crops[::2], whole - crops[1::2], np.arange(1, n + 1)))


def _local_response(node: Node) -> None:
    size = 2 * node.option("Radius") + 1
    terms = {name.lower(): float(node.option(name)) for name in ("Alpha", "Beta", "Bias")}
    terms["alpha"] *= size  # ONNX divides by it
    node.finish(node.main("LRN", node.real(0, CHANNELS_FIRST), size=size, **terms), CHANNELS_FIRST)


RULES: dict[str, Rule] = {
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "L2_POOL_2D": _l2_pool,
    "RESIZE_BILINEAR": _bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _nearest,
    "DEPTH_TO_SPACE": partial(_blocks, "DepthToSpace"),
    "SPACE_TO_DEPTH": partial(_blocks, "SpaceToDepth"),
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
}
