"""Subgraphs and functions: what they would expand to is measured before they are expanded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from ...errors import ModelError
from ..limits import MAX_LAYERS, MAX_MODEL_BYTES, MAX_NESTING


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (entry.g for entry in node.attribute if entry.type == AttributeProto.GRAPH)


def without_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inline the model's functions, once it is clear that the result is within the limits."""
    survey = _Survey(model)
    whole = survey.measure(model.graph.node, 0, copied=False)
    if not survey.called:
        return model
    if whole.copied_bytes + whole.references * survey.largest_argument > MAX_MODEL_BYTES:
        raise ModelError(f"its functions would expand past the limit, {MAX_MODEL_BYTES >> 30} GiB")
    from onnx.inliner import inline_local_functions

    _complete_calls(model)
    _align_opsets(model)
    return inline_local_functions(model, convert_version=True)


def _all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _all_nodes(graph.node)


def _complete_calls(model: onnx.ModelProto) -> None:
    """The inliner drops a function's default attributes, so each call is given them."""
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    for node in (node for body in bodies for node in _all_nodes(body)):
        given = {entry.name for entry in node.attribute}
        offered = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(entry for entry in offered if entry.name not in given)


def _align_opsets(model: onnx.ModelProto) -> None:
    """A function of another opset is valid in the model's if its operators are the same in both."""
    version = next((entry.version for entry in model.opset_import if not entry.domain), 0)
    for function in model.functions:
        used = {node.op_type for node in _all_nodes(function.node) if not node.domain}
        for entry in function.opset_import:
            if not entry.domain and all(
                _since(x, version) == _since(x, entry.version) for x in used
            ):
                entry.version = version or entry.version


def _since(op: str, version: int) -> int | None:
    return onnx.defs.get_schema(op, version).since_version if onnx.defs.has(op, version) else None


@dataclass(slots=True)
class _Extent:
    nodes: int = 0
    height: int = 0
    copied_bytes: int = 0
    references: int = 0
    """Attributes that each take a copy of one of a call's."""

    def include(self, inner: "_Extent") -> None:
        self.nodes += inner.nodes
        self.height = max(self.height, inner.height + 1)
        self.copied_bytes += inner.copied_bytes
        self.references += inner.references


class _Survey:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.called: dict[tuple[str, str, str], _Extent] = {}
        self.largest_argument = 0

    def measure(self, nodes: Iterable[NodeProto], depth: int, copied: bool) -> _Extent:
        """Nodes are `copied` if they lie within a function."""
        _check_depth(depth)
        total = _Extent()
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if function := self._functions.get(key):
                if key not in self.called:
                    self.called[key] = self.measure(function.node, depth + 1, copied=True)
                total.include(self.called[key])
                for argument in (*node.attribute, *function.attribute_proto):
                    self.largest_argument = max(self.largest_argument, argument.ByteSize())
            else:
                total.nodes += 1
                if copied:
                    total.copied_bytes += node.ByteSize()
                    total.references += sum(bool(entry.ref_attr_name) for entry in node.attribute)
            for graph in subgraphs(node):
                total.include(self.measure(graph.node, depth + 1, copied))
            if total.nodes > MAX_LAYERS:
                raise ModelError(f"it has more nodes than the limit, {MAX_LAYERS:,}")
        _check_depth(depth + total.height)
        return total


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"subgraphs and functions nest deeper than the limit, {MAX_NESTING}")
