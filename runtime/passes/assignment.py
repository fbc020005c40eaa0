"""Gives each layer to the first backend in the order of preference that will take it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import BackendError, UnsupportedOperatorError, one_line
from ...pipe.model import Fallback
from ..backends import Backend
from ..graph import FUSED_DOMAIN, Layer, Tensors, onnx_protos
from ..graph.shape_inference import UNKNOWN, infer


@dataclass(frozen=True, slots=True)
class Placement:
    """A layer's backend, and the backends that declined it first. None means that all did."""

    layer: Layer
    backend: Backend | None
    fallbacks: tuple[Fallback, ...]


@dataclass(frozen=True, slots=True)
class BackendPreference:
    """The backends that the user listed, each with the reason why it is unavailable, if it is."""

    backends: tuple[tuple[Backend, str | None], ...]

    @property
    def available(self) -> list[Backend]:
        return [backend for backend, absent in self.backends if absent is None]

    def is_preferred(self, layer: Layer, tensors: Tensors) -> bool:
        """Whether the first available backend takes a layer whose outputs may not be typed yet."""
        backend = next(iter(self.available), None)
        if backend is None or (layer.domain == FUSED_DOMAIN and not backend.takes_fused_layers):
            return False
        known = {name: tensors.get(name, UNKNOWN) for name in (*layer.reads, *layer.writes)}
        return _ask(backend, layer, known, planning=False) is None

    def infer(self, layer: Layer, tensors: Tensors) -> Tensors:
        """A layer's outputs. For an operator that ONNX does not define, a backend may know them."""
        outputs = infer(layer, tensors)
        if all(x is UNKNOWN for x in outputs.values()) and onnx_protos.schema_of(layer) is None:
            answers = (backend._infer(layer, tensors) for backend in self.available)
            return next(filter(None, answers), outputs)
        return outputs

    def place(self, layer: Layer, tensors: Tensors, planning: bool) -> Placement | None:
        """Find the first backend that takes a layer; None if its parts must be placed instead."""
        fallbacks: list[Fallback] = []
        for backend, absent in self.backends:
            if absent is not None:
                reason: str | None = f"unavailable: {absent}"
            elif layer.domain != FUSED_DOMAIN:
                reason = _ask(backend, layer, tensors, planning)
            elif not backend.takes_fused_layers:
                reasons = {part: _ask(backend, part, tensors, False) for part in layer.parts}
                if None in reasons.values():
                    return None
                reason = reasons[_main_part(layer)]
            else:
                reason = _ask(backend, layer, tensors, planning)
                if reason is not None and _ask(backend, _main_part(layer), tensors, False) is None:
                    return None
            if reason is None:
                return Placement(layer, backend, tuple(fallbacks))
            fallbacks.append(Fallback(backend.name, reason))
        return Placement(layer, None, tuple(fallbacks))

    def assign(self, layer: Layer, tensors: Tensors) -> list[Placement]:
        """Place a layer, or else its parts, before input shapes are known."""
        if placement := self.place(layer, tensors, planning=False):
            return [placement]
        return [placement for part in layer.parts for placement in self.assign(part, tensors)]


def _main_part(layer: Layer) -> Layer:
    return next((part for part in layer.parts if part.name == layer.name), layer.parts[0])


def _ask(backend: Backend, layer: Layer, tensors: Tensors, planning: bool) -> str | None:
    """Why a backend declines a layer; None if it accepts."""
    touched = (tensors[name] for name in (*layer.reads, *layer.writes))
    if planning and backend.needs_static_shapes and not all(t.is_static for t in touched):
        return "its shapes are known only when it runs"
    try:
        return backend.decline(layer, tensors)
    except Exception as error:
        raise BackendError(f"{backend.name} failed on {layer!r}: {one_line(error)}") from error


def require_backends(placements: Sequence[Placement]) -> None:
    """Raise one error that lists every operator left without a backend."""
    unplaced: dict[str, list[Placement]] = {}
    for placement in placements:
        if placement.backend is None:
            layer = placement.layer
            custom = layer.domain not in ("", FUSED_DOMAIN)
            op = f"{layer.domain}.{layer.op}" if custom else layer.shown_op
            unplaced.setdefault(op, []).append(placement)
    if unplaced:
        listed = "; ".join(_described(op, found) for op, found in unplaced.items())
        asked = {x.backend for found in unplaced.values() for x in found[0].fallbacks}
        if "OnnxRuntime" not in asked and any(op.startswith("com.microsoft.") for op in unplaced):
            listed += "; add the backend OnnxRuntime for the com.microsoft operators"
        raise UnsupportedOperatorError(f"no chosen backend can run {listed}")


def _described(op: str, found: list[Placement]) -> str:
    more = f" and {len(found) - 1} more" if len(found) > 1 else ""
    reasons = ", ".join(f"{x.backend}: {x.reason}" for x in found[0].fallbacks)
    return f"{op} at {found[0].layer.name!r}{more} ({reasons})"
