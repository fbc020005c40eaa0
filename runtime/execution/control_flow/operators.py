"""What If, Loop, Scan and SequenceMap do, given a way to run their subgraphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ...graph import Layer


class Body(Protocol):
    """A subgraph that is ready to run."""

    def run(self, outer: Sequence[Any], *inputs: Any) -> list[Any]:
        """Run it once. `outer` has the values of its layer's captures."""

    def empty_stack(self, position: int) -> Any:
        """What one of its outputs stacks to, in no iterations."""

    @property
    def output_count(self) -> int: ...


def _if(layer: Layer, bodies: Sequence[Body], outer: Sequence[Any], condition: Any) -> list[Any]:
    results = iter(bodies[not condition.item()].run(outer))
    return [next(results) if name else None for name in layer.outputs]


def _loop(layer: Layer, bodies: Sequence[Body], outer: Sequence[Any], *inputs: Any) -> list[Any]:
    """Run Loop. As in onnxruntime, the body can end it even if no initial condition is given."""
    (body,), (limit, going, *carried) = bodies, inputs if len(inputs) > 1 else (*inputs, None)
    going, first, count = np.array(True) if going is None else going, 1 + len(carried), 0
    scanned: list[list[Any]] = [[] for _ in range(first, body.output_count)]
    trips = np.inf if limit is None else limit.item()
    while count < trips and going.item():
        results = body.run(outer, np.array(count, np.int64), going, *carried)
        going, carried, count = results[0], results[1:first], count + 1
        for items, item in zip(scanned, results[first:], strict=True):
            items.append(item)
    stacks = [_stacked(body, items, i, 0) for i, items in enumerate(scanned, first)]
    return [*(carried if count else map(_copied, carried)), *stacks]


def _scan(layer: Layer, bodies: Sequence[Body], outer: Sequence[Any], *inputs: Any) -> list[Any]:
    if layer.version > 8:
        return _scan_once(layer.attributes, bodies[0], outer, inputs)
    # Opset 8 has a batch axis on everything, after a first input that gives sequence lengths.
    if inputs[0] is not None:
        raise ValueError("Scan of opset 8 with sequence_lens is not supported")
    options = {**layer.attributes, "scan_input_directions": layer.attributes.get("directions")}
    each = [_scan_once(options, bodies[0], outer, item) for item in zip(*inputs[1:], strict=True)]
    return [np.stack(results) for results in zip(*each, strict=True)]


def _scan_once(
    options: Mapping[str, Any], body: Body, outer: Sequence[Any], inputs: Sequence[Any]
) -> list[Any]:
    def axis(side: str, index: int) -> int:
        return int(listed[index]) if (listed := options.get(f"scan_{side}_axes")) else 0

    def ordered(items: Any, side: str, index: int) -> Any:
        backwards = (listed := options.get(f"scan_{side}_directions")) and listed[index]
        return items[::-1] if backwards else items

    held = len(inputs) - options["num_scan_inputs"]
    carried = [np.array(value) for value in inputs[:held]]
    sequences = [
        ordered(np.moveaxis(x, axis("input", i), 0), "input", i)
        for i, x in enumerate(inputs[held:])
    ]
    scanned: list[list[Any]] = [[] for _ in range(held, body.output_count)]
    for items in zip(*sequences, strict=True):
        results = body.run(outer, *carried, *items)
        carried = results[:held]
        for collected, item in zip(scanned, results[held:], strict=True):
            collected.append(item)
    stacks = (
        _stacked(body, ordered(x, "output", i), held + i, axis("output", i))
        for i, x in enumerate(scanned)
    )
    return [*carried, *stacks]


def _sequence_map(
    layer: Layer, bodies: Sequence[Body], outer: Sequence[Any], *inputs: Any
) -> list[Any]:
    """Run SequenceMap. An input that is a tensor goes whole to each iteration."""
    columns = (x if isinstance(x, list) else [x] * len(inputs[0]) for x in inputs)
    results = [bodies[0].run(outer, *items) for items in zip(*columns, strict=True)]
    return [[each[slot] for each in results] for slot in range(len(layer.outputs))]


def _stacked(body: Body, items: list[Any], position: int, axis: int) -> Any:
    stack = np.stack(items) if items else body.empty_stack(position)
    return np.ascontiguousarray(np.moveaxis(stack, 0, axis))


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


OPERATORS: dict[str, Callable[..., list[Any]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
"""Each takes the layer, its subgraphs, its captures and then its inputs. The tensors that it
gives are new; the items of a sequence may be shared."""
