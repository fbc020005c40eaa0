"""Imports a TFLite file into the graph's vocabulary, which is ONNX's."""

from collections import Counter

from ....errors import ModelError, UnsupportedOperatorError, one_line
from ....text import printable
from ...graph import Graph
from . import elementwise, movement, products, reductions, spatial
from .reader import READ_ERRORS, Reader
from .translation import Node, Rule, Translation

RULES: dict[str, Rule] = (
    elementwise.RULES | movement.RULES | products.RULES | reductions.RULES | spatial.RULES
)


def import_tflite(data: bytes, name: str) -> Graph:
    """Import the file's first subgraph. Weights are views of `data` wherever they can be."""
    try:
        reader = Reader(data)
        if not RULES.keys() >= set(reader.operator_names()):
            raise _unsupported(reader.operator_names(everywhere=True))
        subgraph = reader.subgraph()
    except READ_ERRORS as error:
        raise ModelError(f"the TFLite file is damaged or cut short: {one_line(error)}") from error
    translation = Translation(name, subgraph, reader.charge_bytes)
    for operator in subgraph.operators:
        node = Node(translation, operator)
        try:
            RULES[operator.op](node)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{node}: {one_line(error)}") from error
    return translation.finish()


def _unsupported(ops: list[str]) -> UnsupportedOperatorError:
    missing = Counter(op for op in ops if op not in RULES)
    found = (printable(op) + (f" ({n} times)" if n > 1 else "") for op, n in missing.items())
    return UnsupportedOperatorError(f"unsupported TFLite operators: {', '.join(found)}")
