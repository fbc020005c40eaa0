"""Fixes a network's input shapes: folds the shape arithmetic and settles each layer's backend."""

from collections.abc import Sequence
from contextlib import suppress

from ...errors import BackendError, ModelError
from ..graph import FUSED_DOMAIN, Layer, PreCompiledLayer, Shape, Tensor
from ..graph.onnx_protos import plain_layers
from ..graph.shape_inference import UNKNOWN, check_size, infer, infer_fused
from ..passes import OptimizedNetwork
from ..passes.assignment import BackendPreference, Placement, require_backends
from ..passes.folding import FoldBudget, can_fold, fold
from ..passes.partition import pre_compile

InputShapes = tuple[Shape | None, ...]
"""A shape for each input, in the graph's order; None for an input that is not a tensor."""


def specialise(
    network: OptimizedNetwork, preference: BackendPreference, shapes: InputShapes
) -> tuple[Sequence[Placement], dict[str, Tensor]]:
    """Infer, fold and place the layers for these shapes. Return placements and all tensors."""
    specialiser = _Specialiser(network, preference)
    for info, shape in zip(network.graph.inputs, shapes, strict=True):
        if shape is not None:
            specialiser.tensors[info.name] = Tensor(shape, info.dtype)
            check_size(info.name, specialiser.tensors[info.name])
    for layer in network.graph.layers:
        specialiser.visit(layer)
    require_backends(specialiser.placements)
    return specialiser.placements, specialiser.tensors


class _Specialiser:
    """Specialises layers one by one, and collects their tensors and placements."""

    def __init__(self, network: OptimizedNetwork, preference: BackendPreference) -> None:
        self._network, self._preference, self._typed = network, preference, network.tensors
        self.tensors = dict(network.tensors)
        self.placements: list[Placement] = []
        self._budget = FoldBudget()

    def visit(self, layer: Layer) -> None:
        if isinstance(layer, PreCompiledLayer):
            self._pre_compiled(layer)
        elif layer.domain == FUSED_DOMAIN:
            self._fused(layer)
        elif not self._infer_and_fold(layer):
            self._place(layer)

    def _infer_and_fold(self, layer: Layer) -> bool:
        """Infer an unfused layer's outputs and try to fold it. Return whether it was folded."""
        self.tensors.update(infer(layer, self.tensors, self._typed))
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
            with suppress(ModelError):
                self._infer_and_fold(member)
        backend = next((x for x in self._preference.available if x.name == layer.backend), None)
        if backend is None:
            raise BackendError(f"{layer!r} was compiled by {layer.backend}, which is unavailable")
        self.placements.append(Placement(layer, backend, self._network.fallbacks.get(layer, ())))
