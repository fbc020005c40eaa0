"""Import rules for the suppression of overlapping boxes. Results are padded with zeros."""

import numpy as np
from numpy.typing import ArrayLike

from .node import Node, Rule


def _suppressed(node: Node, boxes: str, scores: str, *limits: str | ArrayLike) -> str:
    """[kept, 3]: the batch, class and box of each. `scores` are [1, classes, boxes]."""
    return node.main("NonMaxSuppression", boxes, scores, *limits)


def _column(node: Node, rows: str, index: int) -> str:
    return node.helper("Gather", rows, np.int64(index), axis=1)


def _padded(node: Node, rows: str, length: int) -> str:
    """A batch of one with `length` rows: these, and then zeros."""
    shape = [length, *node.shape_of(rows)[1:]]
    zeros = node.helper("Expand", np.zeros((), np.float32), shape)
    rows = node.helper("Slice", node.helper("Concat", rows, zeros, axis=0), [0], [length])
    return node.helper("Reshape", rows, [1, *shape])


def _count(node: Node, rows: str) -> str:
    return node.helper("Shape", rows, end=1)


def _decoded(node: Node, option: dict[str, float]) -> str:
    """The corners [boxes, 4] that SSD's offsets from its anchors stand for."""
    codes = node.helper("Slice", node.helper("Squeeze", node.real(0), [0]), [0], [4], [1])
    codes = node.helper(
        "Div", codes, np.array([option[f"{axis}_scale"] for axis in "yxhw"], np.float32)
    )
    (shifts, stretches), (centres, sizes) = (
        node.append("Split", (x,), {"axis": 1, "num_outputs": 2}, 2) for x in (codes, node.real(2))
    )
    centres = node.helper("Add", node.helper("Mul", shifts, sizes), centres)
    halves = node.helper("Mul", node.helper("Exp", stretches), node.helper("Mul", sizes, 0.5))
    corners = (node.helper(op, centres, halves) for op in ("Sub", "Add"))
    return node.helper("Concat", *corners, axis=1)


def _detection_post_process(node: Node) -> None:
    """Import SSD's last step. Its fast way suppresses across classes, by each box's best score."""
    option = {"detections_per_class": 100, "use_regular_nms": False} | node.custom_options()
    most, each, classes = (
        option[name] for name in ("max_detections", "max_classes_per_detection", "num_classes")
    )
    boxes = _decoded(node, option)
    scores = node.helper("Slice", node.real(1), [-classes], [node.size(1, 2)], [2])  # no background
    # ONNX keeps the scores above its threshold, and LiteRT those equal to it too.
    floor = np.nextafter(np.float32(option["nms_score_threshold"]), np.float32(-np.inf))
    limits = [np.array([option["nms_iou_threshold"]], np.float32), floor.reshape(1)]
    batch = node.helper("Unsqueeze", boxes, [0])
    if option["use_regular_nms"]:
        scores = node.helper("Transpose", scores, perm=[0, 2, 1])
        kept = _suppressed(node, batch, scores, [option["detections_per_class"]], *limits)
        count = node.helper("Min", _count(node, kept), [most])
        best, places = node.append("TopK", (node.helper("GatherND", scores, kept), count), {}, 2)
        kept = node.helper("Gather", kept, places)
        boxes, labels = node.helper("Gather", boxes, _column(node, kept, 2)), _column(node, kept, 1)
    else:
        top = node.helper("ReduceMax", scores, [2], keepdims=0)
        kept = _suppressed(node, batch, node.helper("Unsqueeze", top, [0]), [most], *limits)
        count, places, listed = _count(node, kept), _column(node, kept, 2), min(each, classes)
        rows = node.helper("Gather", node.helper("Squeeze", scores, [0]), places)
        best, labels = node.append("TopK", (rows, [listed]), {}, 2)
        boxes = node.helper("Gather", boxes, node.helper("Unsqueeze", places, [1]))
        boxes = node.helper("Tile", boxes, [1, listed, 1])
        if listed < each:
            pads = [0, each - listed]
            boxes, labels, best = (
                node.helper("Pad", x, pads, "", [1]) for x in (boxes, labels, best)
            )
        boxes = node.helper("Reshape", boxes, [-1, 4])
        labels, best = (node.helper("Reshape", x, [-1]) for x in (labels, best))
    for slot, found in enumerate((boxes, node.cast(labels, np.float32), best)):
        node.set_output(_padded(node, found, most * each), slot=slot)
    node.set_output(node.cast(count, np.float32), slot=3)


def _non_max_suppression(node: Node) -> None:
    """Import NON_MAX_SUPPRESSION_V4, or V5, which gives the scores too."""
    if node.has(5) and ((sigma := node.value(5)) is None or sigma.any()):
        raise NotImplementedError("soft suppression")
    most, *limits = (
        node.helper("Reshape", x, [1]) for x in (node.indices(2), *map(node.real, (3, 4)))
    )
    boxes, scores = node.helper("Unsqueeze", node.real(0), [0]), node.real(1)
    kept = _suppressed(node, boxes, node.helper("Unsqueeze", scores, [0, 1]), most, *limits)
    places, count = _column(node, kept, 2), _count(node, kept)
    results = [node.cast(places, np.int32), node.helper("Gather", scores, places)]
    pads = node.helper("Concat", [0], node.helper("Sub", most, count), axis=0)
    for slot, y in enumerate(results[: len(node.outputs) - 1]):
        node.set_output(node.helper("Reshape", node.helper("Pad", y, pads), most), slot=slot)
    node.set_output(node.cast(node.helper("Squeeze", count), np.int32), slot=-1)


RULES: dict[str, Rule] = {
    "custom TFLite_Detection_PostProcess": _detection_post_process,
    "NON_MAX_SUPPRESSION_V4": _non_max_suppression,
    "NON_MAX_SUPPRESSION_V5": _non_max_suppression,
}
