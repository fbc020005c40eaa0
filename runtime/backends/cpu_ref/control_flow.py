"""If, Loop, Scan and SequenceMap. A subgraph runs on the same kernels as other layers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from ...graph import Graph, Layer, Tensor, Tensors, onnx_protos
from ...graph.opsets import upgrade_opset
from ...importers.onnx_model import import_onnx
from ..layerwise import Workload

Prepare = Callable[[Layer, Tensors], Workload]


def _subgraph(layer: Layer, attribute: str) -> Graph:
    """Import the subgraph in one of the layer's attributes, without optimising it."""
    model = helper.make_model(
        layer.attributes[attribute], opset_imports=onnx_protos.opsets_of([layer])
    )
    graph = import_onnx(model, layer.name, None)
    for name in layer.captures:  # so that no name made for the subgraph hides one of these
        graph._unique_name(name)
    return graph


class _Body:
    """Interprets a subgraph. A layer is prepared on its first run, when its types are known."""

    def __init__(self, graph: Graph, prepare: Prepare) -> None:
        self.graph, self._prepare = graph, prepare
        self._upgraded: dict[Layer, tuple[list[Layer], dict[str, Any]]] = {}
        self._workloads: dict[Layer, Workload] = {}

    def run(self, outer: Mapping[str, Any], *inputs: Any) -> list[Any]:
        names = (info.name for info in self.graph.inputs)
        given = dict(zip(names, inputs, strict=True))
        values = {"": None, **outer, **self.graph.constants, **given}
        for written in self.graph.layers:
            layers, constants = self._upgraded.get(written) or self._upgrade(written, values)
            values |= constants
            for layer in layers:
                if layer not in self._workloads:
                    self._workloads[layer] = self._prepare(layer, _described(layer, values))
                result = self._workloads[layer](
                    *[values[n] for n in (*layer.inputs, *layer.captures)]
                )
                results = result if isinstance(result, tuple) else (result,)
                for name, value in zip(layer.outputs, results, strict=False):
                    if name:
                        values[name] = np.asarray(value) if isinstance(value, np.generic) else value
        return [values[info.name] for info in self.graph.outputs]

    def _upgrade(
        self, layer: Layer, values: Mapping[str, Any]
    ) -> tuple[list[Layer], dict[str, Any]]:
        tensors = _described(layer, values)
        layers = upgrade_opset(layer, self.graph, tensors)
        made = {name: x.value for name, x in tensors.items() if name not in layer.reads}
        return self._upgraded.setdefault(layer, (layers, made))

    def stacked(self, items: list[Any], position: int, axis: int = 0) -> Any:
        """Stack a scan output. With no iterations, its declaration gives the type and rank."""
        if items:
            return np.stack(items, axis)
        declared = self.graph.outputs[position]
        sizes = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
        return np.moveaxis(np.empty((0, *sizes), declared.dtype or np.float32), 0, axis)


def _described(layer: Layer, values: Mapping[str, Any]) -> dict[str, Tensor]:
    read = {name: values[name] for name in layer.reads}
    return {
        n: Tensor(getattr(x, "shape", None), getattr(x, "dtype", None)) for n, x in read.items()
    }


def _if(
    layer: Layer, bodies: Sequence[_Body], outer: Mapping[str, Any], condition: Any
) -> list[Any]:
    return bodies[not condition.item()].run(outer)


def _loop(
    layer: Layer, bodies: Sequence[_Body], outer: Mapping[str, Any], *inputs: Any
) -> list[Any]:
    """Run Loop. As in onnxruntime, the body can end it even if no initial condition is given."""
    (body,), (limit, going, *carried) = bodies, inputs if len(inputs) > 1 else (*inputs, None)
    going, first, count = np.array(True) if going is None else going, 1 + len(carried), 0
    scanned: list[list[Any]] = [[] for _ in body.graph.outputs[first:]]
    while going.item() and (limit is None or count < limit.item()):
        results = body.run(outer, np.array(count, np.int64), going, *carried)
        going, carried, count = results[0], results[1:first], count + 1
        for items, item in zip(scanned, results[first:], strict=True):
            items.append(item)
    return [*carried, *(body.stacked(items, i) for i, items in enumerate(scanned, first))]


def _scan(
    layer: Layer, bodies: Sequence[_Body], outer: Mapping[str, Any], *inputs: Any
) -> list[Any]:
    if layer.version > 8:
        return _scan_once(layer.attributes, bodies[0], outer, inputs)
    # Opset 8 has a batch axis on everything, after a first input that gives sequence lengths.
    if inputs[0] is not None:
        raise ValueError("Scan of opset 8 with sequence_lens is not supported")
    options = {**layer.attributes, "scan_input_directions": layer.attributes.get("directions")}
    each = [_scan_once(options, bodies[0], outer, item) for item in zip(*inputs[1:], strict=True)]
    return [np.stack(results) for results in zip(*each, strict=True)]


def _scan_once(
    options: Mapping[str, Any], body: _Body, outer: Mapping[str, Any], inputs: Sequence[Any]
) -> list[Any]:
    def axis(side: str, index: int) -> int:
        return int(listed[index]) if (listed := options.get(f"scan_{side}_axes")) else 0

    def ordered(items: Any, side: str, index: int) -> Any:
        backwards = (listed := options.get(f"scan_{side}_directions")) and listed[index]
        return items[::-1] if backwards else items

    held = len(inputs) - options["num_scan_inputs"]
    carried = [np.asarray(value) for value in inputs[:held]]
    sequences = [
        ordered(np.moveaxis(x, axis("input", i), 0), "input", i)
        for i, x in enumerate(inputs[held:])
    ]
    scanned: list[list[Any]] = [[] for _ in body.graph.outputs[held:]]
    for items in zip(*sequences, strict=True):
        results = body.run(outer, *carried, *map(np.asarray, items))
        carried = results[:held]
        for collected, item in zip(scanned, results[held:], strict=True):
            collected.append(item)
    stacks = (
        body.stacked(ordered(x, "output", i), held + i, axis("output", i))
        for i, x in enumerate(scanned)
    )
    return [*carried, *stacks]


def _sequence_map(
    layer: Layer, bodies: Sequence[_Body], outer: Mapping[str, Any], *inputs: Any
) -> list[Any]:
    """Run SequenceMap. An input that is a tensor goes whole to each iteration."""
    columns = (x if isinstance(x, list) else [x] * len(inputs[0]) for x in inputs)
    results = [bodies[0].run(outer, *items) for items in zip(*columns, strict=True)]
    return [[each[slot] for each in results] for slot in range(len(layer.outputs))]


_OPERATORS: dict[str, tuple[Callable[..., list[Any]], tuple[str, ...]]] = {
    "If": (_if, ("then_branch", "else_branch")),
    "Loop": (_loop, ("body",)),
    "Scan": (_scan, ("body",)),
    "SequenceMap": (_sequence_map, ("body",)),
}


def subgraphs(layer: Layer) -> list[Graph]:
    """The subgraphs of a control-flow layer; an empty list for any other layer."""
    names = _OPERATORS[layer.op][1] if layer.op in _OPERATORS and not layer.domain else ()
    return [_subgraph(layer, name) for name in names]


def workload(layer: Layer, graphs: Sequence[Graph], prepare: Prepare) -> Workload:
    """A function that runs a control-flow layer. `prepare` makes its inner layers' workloads."""
    operator = partial(_OPERATORS[layer.op][0], layer, [_Body(x, prepare) for x in graphs])

    def run(*values: Any) -> tuple[Any, ...]:
        inputs, captured = values[: len(layer.inputs)], values[len(layer.inputs) :]
        return tuple(operator(dict(zip(layer.captures, captured, strict=True)), *inputs))

    return run
