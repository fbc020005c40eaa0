"""Walks ONNX subgraphs, and inlines functions after checking how large they would expand."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from ...errors import ModelError
from ..limits import MAX_LAYERS, MAX_MODEL_BYTES, MAX_NESTING

_Key = tuple[str, str, str]
"""A function's domain, name and overload."""


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (entry.g for entry in node.attribute if entry.type == AttributeProto.GRAPH)


def without_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inline the model's functions, once it is clear that the result is within the limits."""
    estimator = _SizeEstimator(model)
    whole = estimator.measure(model.graph.node, 0, copied=False)
    if not estimator.called:
        return model
    if whole.copied_bytes + whole.references * estimator.largest_argument > MAX_MODEL_BYTES:
        raise ModelError(f"its functions would expand past the limit, {MAX_MODEL_BYTES >> 30} GiB")
    from onnx.inliner import inline_local_functions

    _complete_calls(model)
    _align_opsets(model)
    return inline_local_functions(model, convert_version=True)


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Iterate over the nodes and, recursively, those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def _complete_calls(model: onnx.ModelProto) -> None:
    """Copy each function's default attributes into its calls, since the inliner drops them.

    A call that leaves an attribute out also leaves it out of the calls that hand it on, whose own
    defaults then count. So a function gets one overload for each set of attributes left out.
    """
    written = {_key(function): copy.deepcopy(function) for function in model.functions}
    overloads: dict[tuple[_Key, frozenset[str]], str] = {}
    del model.functions[:]

    def complete(nodes: Iterable[NodeProto], absent: frozenset[str]) -> None:
        for node in all_nodes(nodes):
            for entry in [x for x in node.attribute if x.ref_attr_name in absent]:
                node.attribute.remove(entry)
            if function := written.get(key := (node.domain, node.op_type, node.overload)):
                given = {entry.name for entry in node.attribute}
                node.attribute.extend(x for x in function.attribute_proto if x.name not in given)
                left_out = frozenset(function.attribute) - given - {""}
                if (key, left_out) not in overloads:
                    model.functions.append(function)
                    overloads[key, left_out] = model.functions[-1].overload = str(len(overloads))
                    complete(model.functions[-1].node, left_out)
                node.overload = overloads[key, left_out]

    complete(model.graph.node, frozenset())


def _align_opsets(model: onnx.ModelProto) -> None:
    """Reconcile the opsets that functions import with the model's.

    The model gains the domains that only its functions import. A function of another opset takes
    the model's if its operators are the same in both.
    """
    versions = dict(sorted((entry.domain, entry.version) for entry in model.opset_import))
    for function in model.functions:
        for entry in function.opset_import:
            if (domain := entry.domain) not in versions:
                model.opset_import.append(entry)
            ours = versions.setdefault(domain, entry.version)
            used = {node.op_type for node in all_nodes(function.node) if node.domain == domain}
            if all(_since(op, ours, domain) == _since(op, entry.version, domain) for op in used):
                entry.version = ours


def _since(op: str, version: int, domain: str) -> int | None:
    known = onnx.defs.has(op, version, domain)
    return onnx.defs.get_schema(op, version, domain).since_version if known else None


def _key(function: onnx.FunctionProto) -> _Key:
    return function.domain, function.name, function.overload


@dataclass(slots=True)
class _InlinedSize:
    """The size that some nodes would have with all functions inlined."""

    nodes: int = 0
    height: int = 0
    copied_bytes: int = 0
    references: int = 0
    """How many attributes refer to one of a call's, and so would each copy it."""

    def include(self, inner: "_InlinedSize") -> None:
        self.nodes += inner.nodes
        self.height = max(self.height, inner.height + 1)
        self.copied_bytes += inner.copied_bytes
        self.references += inner.references


class _SizeEstimator:
    """Measures a model's size after inlining, without inlining it."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {_key(function): function for function in model.functions}
        self.called: dict[_Key, _InlinedSize] = {}
        self.largest_argument = 0

    def measure(self, nodes: Iterable[NodeProto], depth: int, copied: bool) -> _InlinedSize:
        """Measure nodes, and refuse too many or too deep. `copied` means within a function."""
        _check_depth(depth)
        total = _InlinedSize()
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if function := self._functions.get(key):
                if key not in self.called:
                    self.called[key] = self.measure(function.node, depth + 1, copied=True)
                total.include(self.called[key])
                for argument in (*node.attribute, *function.attribute_proto):
                    self._note_argument(argument)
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

    def _note_argument(self, argument: AttributeProto) -> None:
        """Track the largest call argument, and refuse a subgraph that inlining would enlarge."""
        self.largest_argument = max(self.largest_argument, argument.ByteSize())
        for node in all_nodes(argument.g.node):
            calls = (node.domain, node.op_type, node.overload) in self._functions
            if calls or any(entry.ref_attr_name for entry in node.attribute):
                raise ModelError(
                    f"the subgraph {argument.name!r}, given to a function, may not call one "
                    "or refer to an attribute"
                )


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"subgraphs and functions nest deeper than the limit, {MAX_NESTING}")
