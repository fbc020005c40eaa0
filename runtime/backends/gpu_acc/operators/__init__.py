"""The operators that GpuAcc runs: whether it takes a layer, and the launches for one."""

from collections.abc import Hashable
from functools import partial
from typing import cast

from ....graph import FUSED_DOMAIN, Layer, Tensor, Tensors
from ....graph.sizes import NumberNeeded
from ...cpu_ref import CpuRef
from ..builder import Builder
from ..devices import Device
from ..views import MAX_ELEMENTS, MAX_RANK, View
from . import attention, conv_and_pool, elementwise, matmul, movement, reductions
from .rule import ALL_TYPES, Rule

RULES = {
    op: rule
    for module in (attention, conv_and_pool, elementwise, matmul, movement, reductions)
    for op, rule in module.RULES.items()
}
_FUSED_STEPS = FUSED_DOMAIN, "FusedSteps"
_REFERENCE = CpuRef()


def decline(layer: Layer, tensors: Tensors, device: Device) -> str | None:
    """Return the reason why GpuAcc cannot run a layer, or None if it can."""
    if (layer.domain, layer.op) == _FUSED_STEPS:
        return None  # it is made only of layers that have been accepted
    if _follows_from_sizes(layer, tensors):
        reasons = (_unsupported_tensor(tensors[name], ALL_TYPES) for name in layer.writes)
        return next(filter(None, reasons), None) or _REFERENCE.decline(layer, tensors)
    return _lacks_kernel(layer, tensors, device)


def _follows_from_sizes(layer: Layer, tensors: Tensors) -> bool:
    """Whether a plan for fixed shapes would have folded the layer."""
    return all(tensors[name].per_plan and tensors[name].value is None for name in layer.writes)


def _lacks_kernel(layer: Layer, tensors: Tensors, device: Device) -> str | None:
    rule = RULES.get(layer.op) if layer.domain in ("", FUSED_DOMAIN) else None
    if rule is None:
        return f"it has no kernel for {layer.op}"
    typed = set(layer.inputs[: rule.typed_inputs])
    for name in (*layer.reads, *layer.writes):
        if reason := _unsupported_tensor(tensors[name], rule.types if name in typed else ALL_TYPES):
            return reason
    if not rule.takes_empty and any(_is_empty(tensors[name]) for name in typed if name):
        outputs = [tensors[name] for name in layer.writes]
        if any(output.is_static and output.size for output in outputs):
            return "an input is empty"
    reasons = (condition(layer, tensors) for condition in rule.conditions)
    return next(filter(None, reasons), None) or _too_large(layer, rule, tensors, device)


def _too_large(layer: Layer, rule: Rule, tensors: Tensors, device: Device) -> str | None:
    """Return why a tensor or a temporary would not fit an index or a buffer, or None."""
    touched = [tensors[name] for name in (*layer.reads, *layer.writes)]
    # A float16 tensor may be stored as float32.
    sizes = [x.size * max(4, x.dtype.itemsize) for x in touched if x.is_static and x.dtype]
    if rule.temporary and all(tensor.is_static for tensor in touched):
        if (elements := rule.temporary(layer, tensors)) > 4 * MAX_ELEMENTS:
            return f"it needs more than {4 * MAX_ELEMENTS:,} elements"
        sizes.append(4 * elements)
    if size := next((size for size in sizes if size > device.largest_buffer_bytes), None):
        most = device.largest_buffer_bytes
        return f"it needs a buffer of {size:,} bytes, and the device allows {most:,}"
    return None


def lower(builder: Builder, layer: Layer) -> None:
    """Add an accepted layer's launches to `builder`, and record the views of its outputs."""
    if (layer.domain, layer.op) == _FUSED_STEPS:
        for part in layer.parts:
            lower(builder, part)
        return
    if _follows_from_sizes(layer, builder.tensors):
        if all(map(builder.is_known_to_host, layer.reads)):
            builder.host_layers.append(layer)
            if _picks_from_constant(builder, layer):
                builder.deferred[layer.outputs[0]] = partial(_lower_on_device, builder, layer)
            return
        if reason := _lacks_kernel(layer, builder.tensors, builder.device):
            raise NumberNeeded(f"{layer!r} reads another stage's result, and {reason}")
    _lower_on_device(builder, layer)


def _picks_from_constant(builder: Builder, layer: Layer) -> bool:
    """Whether a layer only selects from a table, such as that of position embeddings.

    The device does that itself, or each new size would upload the selection.
    """
    source = layer.input(0)
    return (
        layer.op in ("Slice", "Expand", "Reshape", "Unsqueeze", "Gather")
        and (source in builder.deferred or builder.tensors[source].value is not None)
        and not _lacks_kernel(layer, builder.tensors, builder.device)
    )


def _lower_on_device(builder: Builder, layer: Layer) -> None:
    outputs = [builder.tensors[name] for name in layer.writes]
    if all(map(_is_empty, outputs)):
        empty = (View.dense(tensor.dims, tensor.dtype) for tensor in outputs if tensor.dtype)
        builder.views.update(zip(layer.writes, empty, strict=True))
        return
    if layer.op in elementwise.RULES:
        # Exporters spell out the same mask again in every block of a transformer.
        if (key := _computation_key(builder, layer)) not in builder.computed:
            builder.computed[key] = cast(View, RULES[layer.op].lower(builder, layer))
        builder.views[layer.outputs[0]] = builder.computed[key]
        return
    result = RULES[layer.op].lower(builder, layer)
    results = [result] if isinstance(result, View) else result
    for name, view in zip(layer.outputs, results, strict=False):
        if name:
            assert view.shape == builder.tensors[name].shape, (layer, view.shape)
            builder.views[name] = view


def _computation_key(builder: Builder, layer: Layer) -> Hashable:
    """Return a key that is the same for two layers that compute the same."""

    def operand(name: str) -> Hashable:
        tensor = builder.tensors[name]
        if tensor.value is None:
            return builder.view(name), tensor.dtype
        return (tensor.dims, tensor.dtype, tensor.value.tobytes()) if tensor.size == 1 else name

    return layer.op, repr(layer.attributes), *(name and operand(name) for name in layer.inputs)


def _unsupported_tensor(tensor: Tensor, types: tuple[str, ...]) -> str | None:
    """Return why a tensor's type, rank or size is unsupported, or None."""
    if tensor.onnx_type is not None and tensor.dtype is None:
        return "it takes only tensors"
    if tensor.dtype is not None and tensor.dtype.name not in types:
        return f"it has no kernel for {tensor.dtype.name}"
    if (tensor.rank or 0) > MAX_RANK:
        return f"a tensor has more than {MAX_RANK} axes"
    if tensor.is_static and tensor.size > MAX_ELEMENTS:
        return f"a tensor has more than {MAX_ELEMENTS:,} elements"
    return None


def _is_empty(tensor: Tensor) -> bool:
    return tensor.is_static and not tensor.size
