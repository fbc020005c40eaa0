"""Imports a TFLite file into the graph's vocabulary, which is ONNX's."""

from collections import Counter

from ....errors import ModelError, UnsupportedOperatorError, one_line
from ....text import printable
from ...graph import Graph, Layer
from . import (
    detection,
    elementwise,
    mediapipe,
    movement,
    products,
    recurrent,
    reductions,
    spatial,
    subgraphs,
)
from .node import Node, Rule
from .reader import READ_ERRORS, FileTensor, Operator, Reader
from .translation import FILE_ORDER, Translation

_FAMILIES = detection, elementwise, mediapipe, movement, products, recurrent, reductions, spatial
RULES: dict[str, Rule] = {op: rule for x in (*_FAMILIES, subgraphs) for op, rule in x.RULES.items()}


def import_tflite(data: bytes, name: str) -> Graph:
    """Import the file's first subgraph, and those that it calls.

    Weights are views of `data` wherever they can be.
    """
    try:
        reader = Reader(data)
        called = reader.called_subgraphs()
        if not RULES.keys() >= set(reader.operator_names(called)):
            raise _unsupported(reader.operator_names())
        main, *_ = [reader.subgraph(index) for index in called]
    except READ_ERRORS as error:
        raise ModelError(f"the TFLite file is damaged or cut short: {one_line(error)}") from error
    translation = Translation(name, reader, _translate)
    translation.run(main.operators)
    try:
        return translation.finish({y: _naming_layer(translation, y) for y in main.outputs})
    except NotImplementedError as error:
        raise UnsupportedOperatorError(f"not supported: {error}") from error


def _translate(translation: Translation, operator: Operator) -> None:
    node = Node(translation, operator)
    try:
        RULES[operator.op](node)
    except NotImplementedError as error:
        raise UnsupportedOperatorError(f"{node}: not supported: {error}") from error
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{node}: {one_line(error)}") from error


def _naming_layer(translation: Translation, output: FileTensor) -> Layer | None:
    """The layer that gives an output its name in the file; None for one that is an input."""
    node: Node = translation.producers.get(output) or Node(
        translation, Operator("Identity", (), (output,), {})
    )
    found, name = node.arranged(output, FILE_ORDER), translation.output_names[output]
    return None if found == name else node.layer("Identity", (found,), (name,), {})


def _unsupported(ops: list[str]) -> UnsupportedOperatorError:
    missing = Counter(op for op in ops if op not in RULES)
    found = (printable(op) + (f" ({n} times)" if n > 1 else "") for op, n in missing.items())
    return UnsupportedOperatorError(f"unsupported TFLite operators: {', '.join(found)}")
