"""Fixes a network's input shapes: folds the shape arithmetic and settles each layer's backend."""

from collections.abc import Sequence
from contextlib import suppress

from ...errors import BackendError, ModelError
from ..graph import FUSED_DOMAIN, Layer, PreCompiledLayer, Shape, Tensor
from ..graph.onnx_protos import plain_layers
from ..graph.shape_inference import UNKNOWN, check_size, infer, infer_fused
from ..passes import OptimizedNetwork
from ..passes.assignment import Placement, Preference, require_backends
from ..passes.folding import Allowance, can_fold, fold
from ..passes.partition import pre_compile

InputShapes = tuple[Shape | None, ...]
"""One for each input, in the graph's order; None for an input that is no tensor."""


def specialise(
    network: OptimizedNetwork, preference: Preference, shapes: InputShapes
) -> tuple[Sequence[Placement], dict[str, Tensor]]:
    """The layers that must run for these shapes, and all their tensors."""
    walk = _Walk(network, preference)
    for info, shape in zip(network.graph.inputs, shapes, strict=True):
        if shape is not None:
            walk.tensors[info.name] = Tensor(shape, info.dtype)
            check_size(info.name, walk.tensors[info.name])
    for layer in network.graph.layers:
        walk.visit(layer)
    require_backends(walk.placements)
    return walk.placements, walk.tensors


class _Walk:
    def __init__(self, network: OptimizedNetwork, preference: Preference) -> None:
        self._network, self._preference, self._typed = network, preference, network.tensors
        self.tensors = dict(network.tensors)
        self.placements: list[Placement] = []
        self._allowance = Allowance()

    def visit(self, layer: Layer) -> None:
        if isinstance(layer, PreCompiledLayer):
            self._pre_compiled(layer)
        elif layer.domain == FUSED_DOMAIN:
            self._fused(layer)
        elif not self._settle(layer):
            self._place(layer)

    def _settle(self, layer: Layer) -> bool:
        """Work out a plain layer's outputs. True if their values, too, are now known."""
        self.tensors.update(infer(layer, self.tensors, self._typed))
        if not can_fold(layer, self.tensors):
            return False
        folded = fold(layer, self.tensors, self._allowance, per_plan=True)
        self.tensors.update(folded or {})
        return folded is not None

    def _fused(self, layer: Layer) -> None:
        outputs = infer_fused(layer, self.tensors, self._typed)
        if outputs is not None and not can_fold(layer, self.tensors):
            self.tensors.update(outputs)
            if self._place(layer):
                return
        for part in layer.parts:
            self.visit(part)

    def _place(self, layer: Layer) -> bool:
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
        """Its shapes are not validated, but what can be known of them helps the layers after it."""
        for member in plain_layers(layer.parts):
            self.tensors.update(dict.fromkeys(member.writes, UNKNOWN))
            with suppress(ModelError):
                self._settle(member)
        backend = next((x for x in self._preference.available if x.name == layer.backend), None)
        if backend is None:
            raise BackendError(f"{layer!r} was compiled by {layer.backend}, which is unavailable")
        self.placements.append(Placement(layer, backend, self._network.fallbacks.get(layer, ())))
