"""Import rules for the operators that call other subgraphs, and for variables."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...graph import Tensor, onnx_protos
from .node import Node, Rule
from .reader import RESOURCE, FileTensor
from .translation import FILE_ORDER, Frame, Order, Scope


@dataclass(frozen=True)
class Operand:
    """What is passed to or from a subgraph: a tensor of the graph, or else a variable."""

    name: str = ""
    order: Order = FILE_ORDER
    variable: Hashable = None


def _operand(node: Node, tensor: FileTensor, keep_order: bool) -> Operand:
    if tensor.dtype == RESOURCE:
        return Operand(variable=_variable(node, tensor))
    order = next(iter(node.translation.forms_of(tensor))) if keep_order else FILE_ORDER
    return Operand(node.arranged(tensor, order), order)


def _operands(node: Node, first: int = 0, keep_order: bool = True) -> list[Operand]:
    return [_operand(node, node.input(i), keep_order) for i in range(first, node.input_count)]


def _call(node: Node, role: str, given: Sequence[Operand], keep_order: bool) -> list[Operand]:
    """Write the layers of the subgraph that an option names, and give its results."""
    translation, frame = node.translation, Frame()
    callee = translation.reader.subgraph(node.option(f"{role}SubgraphIndex"))
    if len(given) != len(callee.inputs):
        raise ValueError(f"its subgraph takes {len(callee.inputs)} inputs, not {len(given)}")
    for tensor, operand in zip(callee.inputs, given, strict=True):
        if operand.name:
            frame.forms[tensor] = {operand.order: operand.name}
        else:
            frame.handles[tensor] = operand.variable
    with translation.in_frame(frame):
        translation.run(callee.operators)
        return [_operand(node, tensor, keep_order) for tensor in callee.outputs]


def _set_outputs(node: Node, results: Sequence[Operand]) -> None:
    if len(results) != len(node.outputs):
        raise ValueError(f"its subgraph gives {len(results)} outputs, not {len(node.outputs)}")
    for slot, result in enumerate(results):
        if result.name:
            node.set_output(result.name, result.order, slot)
        else:
            node.translation.frame.handles[node.outputs[slot]] = result.variable


def close_scope(node: Node, inputs: Sequence[str], results: Sequence[str]) -> onnx.GraphProto:
    """The current scope as an ONNX subgraph. It reads constants from the graph around it."""
    tensors, outputs = node.translation.tensors, [node.helper("Identity", x) for x in results]

    def declared(name: str) -> onnx.ValueInfoProto:
        return helper.make_value_info(name, onnx_protos.type_of(_of_any_size(tensors[name])))

    nodes = [onnx_protos.node_of(layer) for layer in node.translation.scope.layers]
    return helper.make_graph(nodes, node.name, [*map(declared, inputs)], [*map(declared, outputs)])


def append_control_flow(
    node: Node,
    op: str,
    inputs: Sequence[str],
    results: Sequence[Tensor],
    scopes: Sequence[Scope],
    **attributes: Any,
) -> list[str]:
    """Append an If, a Loop or a Scan, whose outputs are like `results`. Give their names."""
    translation, layers = node.translation, [x for scope in scopes for x in scope.layers]
    graphs = [x for x in attributes.values() if isinstance(x, onnx.GraphProto)]
    own = {x.name for graph in graphs for x in graph.input} | {n for x in layers for n in x.writes}
    captures = tuple(dict.fromkeys(name for x in layers for name in x.reads if name not in own))
    outputs = [translation.add_tensor(f"{node.name}:{op}", like) for like in results]
    layer = node.layer(op, tuple(inputs), tuple(outputs), attributes, main=not node.is_named)
    if outputs:
        translation.scope.layers.append(layer.clone(captures=captures, opsets={"": layer.version}))
    return outputs


def _of_any_size(tensor: Tensor) -> Tensor:
    return Tensor(None if tensor.shape is None else (None,) * len(tensor.shape), tensor.dtype)


def _condition(node: Node, results: Sequence[Operand]) -> str:
    if len(results) != 1 or node.translation.tensors[results[0].name].dtype != bool:
        raise ValueError("its condition is not one boolean")
    name = results[0].name
    return node.helper("Reshape", name, np.zeros(0, np.int64)) if node.shape_of(name) else name


def _if(node: Node) -> None:
    translation, given = node.translation, _operands(node, 1)
    condition = _condition(node, [Operand(node.stored(0))])
    scopes, results = [], []
    for role in ("Then", "Else"):
        with translation.in_scope(repeats=False) as scope:
            results.append(_call(node, role, given, keep_order=False))
        scopes.append(scope)
    if any(a.variable != b.variable for a, b in zip(*results, strict=True)):
        raise NotImplementedError("a choice between two variables")
    used = {key: name for scope in scopes for key, name in scope.on_entry.items()}
    changed = [k for k in used if any(x.variables.get(k, used[k]) != used[k] for x in scopes)]
    branches = {}
    for role, scope, result in zip(("then", "else"), scopes, results, strict=True):
        names = [x.name for x in result if x.name]
        names += [scope.variables.get(key, used[key]) for key in changed]
        with translation.in_scope(repeats=False) as reopened:
            reopened.layers = scope.layers
            branches[f"{role}_branch"] = close_scope(node, [], names)
    tensors = translation.tensors
    likes = [Tensor(None, tensors[x.name].dtype) for x in results[0] if x.name]
    likes += [tensors[used[key]] for key in changed]
    outputs = iter(append_control_flow(node, "If", [condition], likes, scopes, **branches))
    _set_outputs(node, [Operand(next(outputs)) if x.name else x for x in results[0]])
    for key, name in zip(changed, outputs, strict=True):
        translation.assign(key, name)


def _while(node: Node) -> None:
    """Import WHILE. What the body hands on unchanged is not carried, so weights stay constants."""
    translation, given = node.translation, _operands(node, keep_order=False)
    body = translation.reader.subgraph(node.option("BodySubgraphIndex"))
    tensors = translation.tensors
    if not len(given) == len(body.inputs) == len(body.outputs):
        raise ValueError("its body does not take and give one tensor for each of its inputs")
    slots = [i for i, x in enumerate(body.inputs) if x is not body.outputs[i] and given[i].name]
    going = _condition(node, _call(node, "Cond", given, keep_order=False))
    with translation.in_scope(repeats=True) as scope:
        inner = list(given)
        for slot in slots:
            like = Tensor(body.inputs[slot].shape, body.inputs[slot].dtype)
            inner[slot] = Operand(translation.add_tensor(body.inputs[slot].name, like))
        results = _call(node, "Body", inner, keep_order=False)
        goes_on = _condition(node, _call(node, "Cond", results, keep_order=False))
        counters = [
            translation.add_tensor(f"{node.name}.{role}", Tensor((), np.dtype(dtype)))
            for role, dtype in (("iteration", np.int64), ("going", np.bool_))
        ]
        proto = close_scope(
            node,
            [*counters, *(inner[slot].name for slot in slots), *scope.on_entry.values()],
            [goes_on, *(results[slot].name for slot in slots), *scope.variables.values()],
        )
    if any(a.variable != b.variable for a, b in zip(given, results, strict=True)):
        raise NotImplementedError("a loop that exchanges variables")
    firsts = [given[slot].name for slot in slots]
    firsts += [translation.scope.variables[key] for key in scope.on_entry]
    likes = [Tensor(None, tensors[name].dtype) for name in firsts[: len(slots)]]
    likes += [tensors[name] for name in firsts[len(slots) :]]
    outputs = append_control_flow(node, "Loop", ["", going, *firsts], likes, [scope], body=proto)
    finals = dict(zip(slots, map(Operand, outputs), strict=False))
    _set_outputs(node, [finals.get(slot, x) for slot, x in enumerate(given)])
    for key, name in zip(scope.on_entry, outputs[len(slots) :], strict=True):
        if scope.variables[key] != scope.on_entry[key]:
            translation.assign(key, name)


def _composite(node: Node) -> None:
    _set_outputs(node, _call(node, "Decomposition", _operands(node), keep_order=True))


def _call_once(node: Node) -> None:
    _call(node, "Init", [], keep_order=False)
    node.translation.keep_as_initial_values()


def _variable(node: Node, handle: FileTensor) -> Hashable:
    if handle not in node.translation.frame.handles:
        raise ValueError(f"tensor {handle.name!r} refers to no variable")
    return node.translation.frame.handles[handle]


def _handle(node: Node) -> None:
    key = node.option("Container", None) or b"", node.option("SharedName", None) or b""
    node.translation.frame.handles[node.outputs[0]] = key


def _read(node: Node) -> None:
    like = Tensor(node.outputs[0].shape, node.outputs[0].dtype)
    node.set_output(node.translation.variable(_variable(node, node.input(0)), like))


def _assign(node: Node) -> None:
    node.translation.assign(_variable(node, node.input(0)), node.stored(1))


RULES: dict[str, Rule] = {
    "IF": _if,
    "WHILE": _while,
    "STABLEHLO_COMPOSITE": _composite,
    "CALL_ONCE": _call_once,
    "VAR_HANDLE": _handle,
    "READ_VARIABLE": _read,
    "ASSIGN_VARIABLE": _assign,
}
