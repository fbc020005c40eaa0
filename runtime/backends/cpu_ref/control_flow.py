"""Loop and Scan for `onnx.reference`.

Its own Loop runs no iteration when the condition is left out and stacks results along the wrong
axis, and its Scan knows only the default axes and directions.
"""

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from ...graph.onnx_form import tensor_of


class _Iterating(OpRun):
    body: Any

    def need_context(self) -> bool:
        return True

    def _step(self, context: dict[str, Any] | None, *values: Any) -> list[Any]:
        feeds = (context or {}) | dict(zip(self.body.input_names, values, strict=True))
        return list(self.body.run(None, feeds))

    def _stacked(self, items: list[Any], position: int, axis: int = 0) -> Any:
        """With no iteration, the body's declaration is all that tells the type and the rank."""
        if items:
            return np.stack(items, axis)
        declared = tensor_of(self.body.output_types[position])
        sizes = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
        return np.moveaxis(np.empty((0, *sizes), declared.dtype or np.float32), 0, axis)


class Loop(_Iterating):
    def _run(self, limit: Any, condition: Any = None, *state: Any, **options: Any) -> Any:
        carried, going = list(state), np.array(True) if condition is None else condition
        first = 1 + len(carried)
        scanned: list[list[Any]] = [[] for _ in self.body.output_names[first:]]
        count = 0
        while (condition is None or going) and (limit is None or count < limit):
            results = self._step(options.get("context"), np.array(count, np.int64), going, *carried)
            going, carried, count = results[0], results[1:first], count + 1
            for items, item in zip(scanned, results[first:], strict=True):
                items.append(item)
        return (*carried, *(self._stacked(x, i) for i, x in enumerate(scanned, first)))


class Scan(_Iterating):
    def _run(self, *inputs: Any, **options: Any) -> Any:
        if self.run_params["opsets"][""] > 8:
            return self._scan(inputs, options)
        # Opset 8 has a batch axis on everything, after a first input that gives sequence lengths.
        if inputs[0] is not None:
            raise NotImplementedError("Scan of opset 8 with sequence_lens is not supported")
        options |= {"scan_input_directions": options.get("directions")}
        each = [self._scan(item, options) for item in zip(*inputs[1:], strict=True)]
        return tuple(np.stack(results) for results in zip(*each, strict=True))

    def _scan(self, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
        def setting(name: str, index: int) -> int:
            return 0 if options.get(name) is None else int(options[name][index])

        held = len(inputs) - options["num_scan_inputs"]
        carried = [np.asarray(value) for value in inputs[:held]]
        sequences = [
            np.moveaxis(x, setting("scan_input_axes", i), 0)[
                :: 1 - 2 * setting("scan_input_directions", i)
            ]
            for i, x in enumerate(inputs[held:])
        ]
        scanned: list[list[Any]] = [[] for _ in self.body.output_names[held:]]
        for items in zip(*sequences, strict=True):
            results = self._step(options.get("context"), *carried, *map(np.asarray, items))
            carried = results[:held]
            for collected, item in zip(scanned, results[held:], strict=True):
                collected.append(item)
        ordered = (
            x[:: 1 - 2 * setting("scan_output_directions", i)] for i, x in enumerate(scanned)
        )
        stacked = (
            self._stacked(x, held + i, setting("scan_output_axes", i))
            for i, x in enumerate(ordered)
        )
        return (*carried, *stacked)
