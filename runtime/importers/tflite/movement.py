"""Import rules for the operators that only move data. Quantised values move as they are stored."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .node import Node, Rule, place
from .translation import FILE_ORDER, Order

_PAST_END = 1 << 31
"""An index past either end of any axis."""


def _reshape(node: Node) -> None:
    if node.has(1) and len(node.shape(1)) == 1:
        shape = node.indices(1)
    else:  # old files give it as an option, where [0] means a scalar
        sizes = node.option("NewShape", node.outputs[0].shape)
        shape = np.array([] if sizes == [0] else sizes, np.int64)
    node.set_output(node.main("Reshape", node.stored(0), shape))


def _squeeze(node: Node) -> None:
    rank = len(node.shape(0))
    axes = sorted({place(axis, rank, FILE_ORDER) for axis in node.option("SqueezeDims", [])})
    node.set_output(node.main("Squeeze", node.stored(0), *([axes] if axes else [])))


def _transpose(node: Node) -> None:
    order, rank = node.order(0), len(node.shape(0))
    perm = [place(axis, rank, order) for axis in node.integers(1)]
    node.set_output(node.main("Transpose", node.stored(0, order), perm=perm))


def _requantised(node: Node, slot: int, order: Order) -> str:
    """An input, requantised to the output's scale if that differs."""
    if node.input(slot).quantization in (None, node.outputs[0].quantization):
        return node.stored(slot, order)
    return node.quantised(node.real(slot, order))


def _concatenate(node: Node) -> None:
    slots = range(node.input_count)
    order = node.order(*slots)
    axis = place(node.option("Axis"), len(node.shape(0)), order)
    y = node.main("Concat", *(_requantised(node, slot, order) for slot in slots), axis=axis)
    if node.option("FusedActivationFunction"):
        node.finish(node.dequantised(y, node.outputs[0].quantization, node.outputs[0].dtype), order)
    else:
        node.set_output(y, order)


def _pack(node: Node) -> None:
    axis, slots = node.option("Axis"), range(node.input_count)
    rows = [
        node.helper("Unsqueeze", _requantised(node, slot, FILE_ORDER), [axis]) for slot in slots
    ]
    node.set_output(node.main("Concat", *rows, axis=axis))


def _unpack(node: Node) -> None:
    axis, count = node.option("Axis"), len(node.outputs)
    attributes = {"axis": axis, "num_outputs": count}
    for slot, row in enumerate(node.append("Split", (node.stored(0),), attributes, count, True)):
        node.set_output(node.helper("Squeeze", row, [axis]), slot=slot)


def _split(node: Node, slot: int, axis: int, sizes: list[int]) -> None:
    order, count = node.order(slot), len(node.outputs)
    attributes = {"axis": place(axis, len(node.shape(slot)), order)}
    attributes |= {} if sizes else {"num_outputs": count}
    inputs = (node.stored(slot, order), node.constant(sizes) if sizes else "")
    for output, part in enumerate(node.append("Split", inputs, attributes, count, main=True)):
        node.set_output(part, order, output)


def _split_evenly(node: Node) -> None:
    _split(node, 1, node.integers(0)[0], [])


def _split_by_sizes(node: Node) -> None:
    sizes, (axis,) = node.integers(1), node.integers(2)
    sizes = [node.size(0, axis) - sum(sizes) - 1 if size == -1 else size for size in sizes]
    _split(node, 0, axis, sizes)


def _pads(node: Node, order: Order) -> NDArray[np.int64]:
    widths = np.array(node.integers(1), np.int64).reshape(-1, 2)
    if (widths < 0).any():
        raise ValueError("a padding is negative")
    return (widths[list(order)] if order else widths).T.ravel()


def _pad(node: Node) -> None:
    order, x = node.order(0), node.input(0)
    zero = np.array(x.quantization.zero_point if x.quantization else 0, x.dtype)
    fill = node.helper("Reshape", node.stored(2), np.zeros(0, np.int64)) if node.has(2) else zero
    node.set_output(node.main("Pad", node.stored(0, order), _pads(node, order), fill), order)


def _mirror_pad(node: Node) -> None:
    order = node.order(0)
    x, pads = node.stored(0, order), _pads(node, order)
    if not node.option("Mode"):
        node.set_output(node.main("Pad", x, pads, mode="reflect"), order)
        return
    for axis, widths in enumerate(pads.reshape(2, -1).T):  # ONNX cannot repeat the edge as it turns
        if widths.any():
            size = node.size(0, order[axis] if order else axis)
            if widths.max() > size or size > 1 << 20:
                raise ValueError(f"an axis of {size} cannot be mirrored by {widths.max()}")
            x = node.helper("Gather", x, np.pad(np.arange(size), widths, "symmetric"), axis=axis)
    node.set_output(x, order)


def _slice(node: Node) -> None:
    order, rank = node.order(0), len(node.shape(0))
    starts, sizes = node.indices(1), node.indices(2)
    ends: Any
    if isinstance(starts, str) or isinstance(sizes, str):
        ends = node.helper("Add", starts, sizes)
        ends = node.helper("Where", node.helper("Less", sizes, 0), _PAST_END, ends)
    else:
        ends = np.where(sizes < 0, _PAST_END, starts + sizes)
    axes = [place(axis, rank, order) for axis in range(rank)]
    node.set_output(node.main("Slice", node.stored(0, order), starts, ends, axes), order)


def _strided_slice(node: Node) -> None:
    """Import STRIDED_SLICE: Python's indexing, with a mask bit for each entry of the index."""
    steps, rank = np.array(node.integers(3), np.int64), len(node.shape(0))
    if node.option("Offset"):
        raise NotImplementedError("ends that are offsets")
    open_start, open_end, dots, new, single = (
        (node.option(f"{name}Mask") >> np.arange(len(steps))) & 1 == 1
        for name in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")
    )
    new &= ~dots
    real = ~dots & ~new
    single &= real
    taken = np.where(dots, rank - real.sum(), real)  # how many of the input's axes each one uses
    axes, given = np.cumsum(taken) - taken, np.where(new, 1, taken * ~single)
    order = FILE_ORDER if new.any() or single.any() else node.order(0)
    backwards = (steps < 0) & ~single
    starts = _bounds(node, 1, open_start, np.where(backwards, _PAST_END, 0), real)
    ends = _bounds(node, 2, open_end, np.where(backwards, -_PAST_END, _PAST_END), real)
    if single.any():
        first = np.array(node.integers(1)) * ~open_start
        ends = _bounds(node, 2, open_end | single, _ends(first, single, backwards), real)
    placed = np.array([place(axis, rank, order) for axis in axes[real]], np.int64)
    y = node.stored(0, order)
    if real.any():
        y = node.main("Slice", y, starts, ends, placed, np.where(single, 1, steps)[real])
    if single.any():
        y = node.helper("Squeeze", y, axes[single])
    if new.any():
        y = node.helper("Unsqueeze", y, (np.cumsum(given) - given)[new])
    node.set_output(y, order)


def _ends(first: Any, single: Any, backwards: Any) -> Any:
    """The default slice ends: one past a single index, else the far end of the axis."""
    return np.where(single & (first != -1), first + 1, np.where(backwards, -_PAST_END, _PAST_END))


def _bounds(node: Node, slot: int, masked: Any, instead: Any, real: Any) -> Any:
    """The starts or ends of the `real` entries, with `instead` where they are `masked`."""
    if isinstance(given := node.indices(slot), str):
        chosen = node.helper("Where", masked, instead, given)
        return node.helper("Gather", chosen, np.flatnonzero(real))
    return np.where(masked, instead, given)[real]


def _gather(node: Node) -> None:
    x, indices, rank = node.stored(0), node.stored(1), len(node.shape(0))
    axis, batch = place(node.option("Axis"), rank, FILE_ORDER), node.option("BatchDims")
    batch += len(node.shape(1)) if batch < 0 else 0
    if batch == 0:
        node.set_output(node.main("Gather", x, indices, axis=axis))
    elif batch == axis:
        indices = node.helper("Unsqueeze", node.indices(1), [-1])
        node.set_output(node.main("GatherND", x, indices, batch_dims=batch))
    else:
        raise NotImplementedError(f"batch_dims of {batch}, which is neither 0 nor the axis")


def _embedding(node: Node) -> None:
    table = node.input(1)
    rows, quantization = node.main("Gather", node.stored(1), node.stored(0)), table.quantization
    if quantization is None or node.outputs[0].dtype == table.dtype:
        node.set_output(rows)
    elif quantization.axis is None:
        node.set_output(node.dequantised(rows, quantization, table.dtype))
    else:
        scales = node.helper("Gather", np.array(quantization.scale, np.float32), node.stored(0))
        node.set_output(node.helper("DequantizeLinear", rows, scales, axis=0))


def _one_hot(node: Node) -> None:
    rank = len(node.shape(0)) + 1
    axis, (depth,) = place(node.option("Axis"), rank, FILE_ORDER), node.integers(1)
    classes = node.helper("Range", *np.array([0, depth, 1], node.input(0).dtype))
    classes = node.helper("Reshape", classes, [-1, *[1] * (rank - 1 - axis)])
    chosen = node.helper("Equal", node.helper("Unsqueeze", node.stored(0), [axis]), classes)
    node.set_output(node.main("Where", chosen, node.stored(2), node.stored(3)))


def _reverse(node: Node) -> None:
    axes = np.array(node.integers(1), np.int64)
    ones = np.ones_like(axes)
    node.set_output(node.main("Slice", node.stored(0), -ones, -_PAST_END * ones, axes, -ones))


def _shape(node: Node) -> None:
    y, wanted = node.main("Shape", node.stored(0, node.order(0))), node.outputs[0].dtype
    if order := node.order(0):
        y = node.helper("Gather", y, np.argsort(order))
    node.set_output(node.cast(y, wanted))


def _zeros(node: Node) -> None:
    shape = node.helper("Shape", node.stored(0))
    node.set_output(node.main("Expand", np.zeros((), node.outputs[0].dtype), shape))


def _update_slice(node: Node) -> None:
    """Import DYNAMIC_UPDATE_SLICE. A start is moved so that the update fits."""
    x, update, rank = node.stored(0), node.stored(1), len(node.shape(0))
    room = node.helper("Sub", node.helper("Shape", x), sizes := node.helper("Shape", update))
    starts = node.helper("Min", node.helper("Max", node.indices(2), np.int64(0)), room)
    pairs = enumerate(zip(node.shape(0), node.shape(1), strict=True))
    depth = 1 + max((i for i, (a, b) in pairs if a != b or not isinstance(a, int)), default=0)
    lead, columns = node.helper("Slice", sizes, [0], [depth]), []
    for axis in range(depth):  # the axes after these are replaced whole
        steps = node.helper("Range", np.int64(0), node.helper("Gather", sizes, axis), np.int64(1))
        steps = node.helper("Reshape", steps, [-1, *[1] * (depth - 1 - axis)])
        columns.append(node.helper("Unsqueeze", node.helper("Expand", steps, lead), [-1]))
    offsets = node.helper("Concat", *columns, axis=-1)
    places = node.helper("Add", offsets, node.helper("Slice", starts, [0], [depth]))
    node.set_output(node.main("ScatterND", x, places, update) if rank else update)


def _scatter(node: Node) -> None:
    zeros = node.helper("Expand", np.zeros((), node.outputs[0].dtype), node.indices(2))
    node.set_output(node.main("ScatterND", zeros, node.indices(0), node.stored(1), reduction="add"))


def _reverse_sequences(node: Node) -> None:
    time, batch, rank = node.option("SeqDim"), node.option("BatchDim"), len(node.shape(0))
    order = (time, batch, *(axis for axis in range(rank) if axis not in (time, batch)))
    y = node.main("ReverseSequence", node.stored(0, order), node.indices(1))
    node.set_output(node.helper("Transpose", y, perm=np.argsort(order).tolist()))


def _with_indices(op: str, node: Node) -> None:
    node.set_output(node.main(op, node.stored(0), node.indices(1)))


RULES: dict[str, Rule] = {
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda node: node.set_output(
        node.main("Unsqueeze", node.stored(0), node.integers(1))
    ),
    "TRANSPOSE": _transpose,
    "CONCATENATION": _concatenate,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": _split_evenly,
    "SPLIT_V": _split_by_sizes,
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _mirror_pad,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "REVERSE_V2": _reverse,
    "GATHER": _gather,
    "GATHER_ND": partial(_with_indices, "GatherND"),
    "EMBEDDING_LOOKUP": _embedding,
    "ONE_HOT": _one_hot,
    "TILE": partial(_with_indices, "Tile"),
    "BROADCAST_TO": partial(_with_indices, "Expand"),
    "FILL": lambda node: node.set_output(node.main("Expand", node.stored(1), node.indices(0))),
    "RANGE": lambda node: node.set_output(node.main("Range", *map(node.stored, range(3)))),
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "SCATTER_ND": _scatter,
    "REVERSE_SEQUENCE": _reverse_sequences,
    "WHERE": lambda node: node.set_output(
        node.helper("Transpose", node.main("NonZero", node.stored(0)))
    ),
    "RANK": lambda node: node.set_output(node.constant(np.int32(len(node.shape(0))))),
    "ZEROS_LIKE": _zeros,
    "SHAPE": _shape,
    "DENSIFY": lambda node: node.set_output(node.stored(0)),  # the reader has done it
}
