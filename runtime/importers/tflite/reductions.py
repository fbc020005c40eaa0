"""Import rules for reductions, softmax and the other operators that work along axes."""

from functools import partial

import numpy as np

from .node import Node, Rule, place
from .translation import FILE_ORDER


def _reduce(op: str, node: Node) -> None:
    rank, keep = len(node.shape(0)), int(node.option("KeepDims"))
    axes = {place(axis, rank, FILE_ORDER) for axis in node.integers(1)}
    order = node.order(0) if keep or axes == {1, 2} else FILE_ORDER
    placed = np.array(sorted(place(axis, rank, order) for axis in axes), np.int64)
    y = node.main(op, node.real(0, order), placed, keepdims=keep, noop_with_empty_axes=1)
    node.finish(y, order if keep else FILE_ORDER)


def _arg(op: str, node: Node) -> None:
    (axis,) = node.integers(1)
    x = node.cast(node.stored(0), np.uint8) if node.input(0).dtype == bool else node.stored(0)
    y, wanted = node.main(op, x, axis=axis, keepdims=0), node.outputs[0].dtype
    node.set_output(y if wanted == np.int64 else node.cast(y, wanted))


def _softmax(op: str, node: Node) -> None:
    x, beta = node.real(0), node.option("Beta", 1.0)
    node.finish(node.main(op, x if beta == 1 else node.helper("Mul", x, beta), axis=-1))


def _l2_normalise(node: Node) -> None:
    x = node.real(0)
    length = node.helper("Max", node.helper("ReduceL2", x, [-1]), 1e-6)
    node.finish(node.main("Div", x, length))


def _cumulative_sum(node: Node) -> None:
    ways = {name.lower(): int(node.option(name)) for name in ("Exclusive", "Reverse")}
    node.finish(node.main("CumSum", node.real(0), np.int64(*node.integers(1)), **ways))


def _top_k(node: Node) -> None:
    values, indices = node.append("TopK", (node.stored(0), node.integers(1)), {}, 2, main=True)
    node.set_output(values)
    node.set_output(node.cast(indices, node.outputs[1].dtype), slot=1)


RULES: dict[str, Rule] = {
    "MEAN": partial(_reduce, "ReduceMean"),
    "SUM": partial(_reduce, "ReduceSum"),
    "REDUCE_MAX": partial(_reduce, "ReduceMax"),
    "REDUCE_MIN": partial(_reduce, "ReduceMin"),
    "REDUCE_PROD": partial(_reduce, "ReduceProd"),
    "REDUCE_ANY": partial(_reduce, "ReduceMax"),
    "REDUCE_ALL": partial(_reduce, "ReduceMin"),
    "ARG_MAX": partial(_arg, "ArgMax"),
    "ARG_MIN": partial(_arg, "ArgMin"),
    "SOFTMAX": partial(_softmax, "Softmax"),
    "LOG_SOFTMAX": partial(_softmax, "LogSoftmax"),
    "L2_NORMALIZATION": _l2_normalise,
    "CUMSUM": _cumulative_sum,
    "TOPK_V2": _top_k,
}
