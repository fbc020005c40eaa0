"""Fixes a network's input shapes: folds the shape arithmetic and settles each layer's backend."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...errors import BackendError, ModelError
from ..backends.control_flow import RUNTIME
from ..graph import FUSED_DOMAIN, Layer, PreCompiledLayer, Tensor
from ..graph.onnx_protos import plain_layers
from ..graph.shape_inference import UNKNOWN, check_size, infer, infer_fused
from ..graph.sizes import NumberNeeded, example, is_symbolic
from ..passes import OptimizedNetwork
from ..passes.assignment import BackendPreference, Placement, require_backends
from ..passes.folding import FoldBudget, can_fold, fold, is_foldable, reads_only_shape
from ..passes.optimized import ControlFlowLayer
from ..passes.partition import pre_compile
from .sequels import Postponed
from .size_arithmetic import follow
from .sizes import InputShapes


def specialise(
    network: OptimizedNetwork,
    preference: BackendPreference,
    shapes: InputShapes,
    symbolic: bool = False,
    postponed: Postponed | None = None,
) -> tuple[Sequence[Placement], dict[str, Tensor]]:
    """Infer, fold and place the layers for these shapes. Return placements and all tensors.

    With `symbolic` shapes, it raises NumberNeeded where numbers would give a better plan.
    The layers that `postponed` takes are left out.
    """
    specialiser = (_SymbolicSpecialiser if symbolic else _Specialiser)(network, preference)
    for info, shape in zip(network.graph.inputs, shapes, strict=True):
        if shape is not None:
            specialiser.tensors[info.name] = Tensor(shape, info.dtype)
            check_size(info.name, specialiser.tensors[info.name])
    waiting = network.graph.layers[::-1]
    while waiting:
        layer = waiting.pop()
        if postponed and postponed.takes(layer, specialiser.tensors):
            continue
        if (branch := _decided_branch(layer, specialiser.tensors)) is None:
            specialiser.visit(layer)
        else:
            waiting += branch[::-1]
    wanted = {info.name for info in network.graph.outputs}
    placements = specialiser.finish(wanted.union(postponed.reads() if postponed else ()))
    require_backends(placements)
    return placements, specialiser.tensors


def _decided_branch(layer: Layer, tensors: dict[str, Tensor]) -> list[Layer] | None:
    """The layers that stand in for an If whose condition is known; None for any other layer."""
    if not isinstance(layer, ControlFlowLayer) or layer.op != "If":
        return None
    if (condition := tensors[layer.inputs[0]].value) is None or condition.size != 1:
        return None
    if isinstance(branch := layer.subgraphs[not condition.item()], ModelError):
        raise ModelError(*branch.args)
    for name in layer.writes:  # the other branch may give another constant of the same name
        if (given := branch.tensors[name]).value is not None:
            tensors[name] = replace(given, per_plan=True)
    return branch.graph.layers


class _Specialiser:
    """Specialises layers one by one, and collects their tensors and placements."""

    def __init__(self, network: OptimizedNetwork, preference: BackendPreference) -> None:
        self._network, self._preference, self._typed = network, preference, network.tensors
        self.tensors = dict(network.tensors)
        self.placements: list[Placement] = []
        self._budget = FoldBudget()

    def visit(self, layer: Layer) -> None:
        if isinstance(layer, ControlFlowLayer):
            self.placements.append(Placement(layer, RUNTIME, ()))
        elif isinstance(layer, PreCompiledLayer):
            self._pre_compiled(layer)
        elif layer.domain == FUSED_DOMAIN:
            self._fused(layer)
        elif not self._infer_and_fold(layer):
            self._place(layer)

    def finish(self, needed: set[str]) -> list[Placement]:
        return self.placements

    def _infer_and_fold(self, layer: Layer) -> bool:
        """Infer an unfused layer's outputs and try to fold it. Return whether it was folded."""
        self.tensors.update(infer(layer, self.tensors, self._typed))
        return self._fold(layer)

    def _fold(self, layer: Layer) -> bool:
        if not can_fold(layer, self.tensors):
            return False
        folded = fold(layer, self.tensors, self._budget, per_plan=True)
        self.tensors.update(folded or {})
        return folded is not None

    def _fused(self, layer: Layer) -> None:
        """Place a fused layer whole if these shapes allow that, else its parts."""
        outputs = infer_fused(layer, self.tensors, self._typed)
        if outputs is not None and not can_fold(layer, self.tensors):
            self.tensors.update(outputs)
            if self._place(layer):
                return
        for part in layer.parts:
            self.visit(part)

    def _place(self, layer: Layer) -> bool:
        """Assign a layer to a backend. Return False if its parts must be placed instead."""
        placement = self._preference.place(layer, self.tensors, planning=True)
        if placement is None:
            return False
        if (backend := placement.backend) and backend.compiles_subgraphs:
            opset = self._network.graph.opset
            compiled = pre_compile(backend, [layer], layer.writes, self.tensors, opset)
            placement = Placement(compiled, backend, placement.fallbacks)
        self.placements.append(placement)
        return True

    def _pre_compiled(self, layer: PreCompiledLayer) -> None:
        """Place a PreCompiled layer on the backend that compiled it.

        Its shapes are not validated, but are inferred where possible for the layers after it.
        """
        for member in plain_layers(layer.parts):
            self.tensors.update(dict.fromkeys(member.writes, UNKNOWN))
            with suppress(ModelError, NumberNeeded):
                self._infer_and_fold(member)
        backend = next((x for x in self._preference.available if x.name == layer.backend), None)
        if backend is None:
            raise BackendError(f"{layer!r} was compiled by {layer.backend}, which is unavailable")
        self.placements.append(Placement(layer, backend, self._network.fallbacks.get(layer, ())))


class _SymbolicSpecialiser(_Specialiser):
    """Follows the shape arithmetic over symbols. What else follows from sizes becomes a layer."""

    def finish(self, needed: set[str]) -> list[Placement]:
        """Leave out the layers that follow from sizes, and of which only the shape was wanted."""
        kept = []
        for placement in reversed(self.placements):
            writes = placement.layer.writes
            if any(name in needed or not self.tensors[name].per_plan for name in writes):
                needed.update(placement.layer.reads)
                kept.append(placement)
        return kept[::-1]

    def _fold(self, layer: Layer) -> bool:
        tensors = self.tensors
        inputs = [tensors[name] for name in layer.reads]
        if not reads_only_shape(layer) and all(x.value is not None for x in inputs):
            return super()._fold(layer)
        if (followed := follow(layer, tensors)) is not None:
            tensors[layer.outputs[0]] = followed
            return followed.value is not None or np.dtype(followed.dtype).kind == "i"
        if not all(tensors[name].is_static for name in layer.writes):
            self._require_same_as_with_numbers(layer, inputs)
        return False

    def _place(self, layer: Layer) -> bool:
        inputs = (self.tensors[name] for name in layer.reads)
        if is_foldable(layer) and all(x.per_plan or x.value is not None for x in inputs):
            for name in layer.writes:
                self.tensors[name] = replace(self.tensors[name], per_plan=True)
        return super()._place(layer)

    def _require_same_as_with_numbers(self, layer: Layer, inputs: list[Tensor]) -> None:
        """Raise NumberNeeded if a plan for fixed shapes might know this layer's output sizes."""
        if not all(x.is_static for x in inputs):
            return
        if not any(x.per_plan and x.value is None and x._formula is None for x in inputs):
            examples = dict(zip(layer.reads, map(_example_of, inputs), strict=True))
            outputs = infer(layer, examples, self._typed).values()
            if not can_fold(layer, examples) and not all(x.is_static for x in outputs):
                return
        raise NumberNeeded(f"the shapes that {layer!r} gives are not known over symbols")

    def _pre_compiled(self, layer: PreCompiledLayer) -> None:
        if all(backend.name != layer.backend for backend in self._preference.available):
            raise NumberNeeded(f"{layer!r} was compiled by {layer.backend}")
        super()._pre_compiled(layer)


def _example_of(tensor: Tensor) -> Tensor:
    """The tensor as a plan for the example's shapes would have it."""
    if tensor._formula is not None:
        if not all(isinstance(x, int | float) or is_symbolic([x]) for x in tensor._formula.flat):
            raise NumberNeeded("a size is a fraction")
        numbers = np.array([*map(example, tensor._formula.flat)], tensor.dtype)
        return Tensor.constant(numbers.reshape(tensor.dims))
    return replace(tensor, shape=tuple(map(example, tensor.dims)))
