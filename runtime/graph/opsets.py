"""Upgrades operators to the graph's opset, so that passes and backends know one form of each."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from ...errors import ModelError, one_line
from .early_opsets import FIRST_MODERN_OPSET, modernise
from .graph import Graph
from .layer import Layer
from .shape_inference import BAD_OPERAND_ERRORS
from .shape_rules import REDUCTIONS
from .tensor import Tensor
from .upgrade import Upgrade


def _integers(*attributes: str) -> Callable[[Upgrade], None]:
    """An upgrade that turns these integer attributes into inputs 1, 2 and so on."""

    def change(x: Upgrade) -> None:
        for slot, attribute in enumerate(attributes, 1):
            x.to_input(attribute, slot)

    return change


def _clip(x: Upgrade) -> None:
    x.to_input("min", 1, x.first.dtype or np.float32)
    x.to_input("max", 2, x.first.dtype or np.float32)


def _pad(x: Upgrade) -> None:
    x.to_input("pads", 1)
    x.to_input("value", 2, x.first.dtype or np.float32)


def _top_k(x: Upgrade) -> None:
    x.attributes["k"] = [x.attributes.get("k")]
    x.to_input("k", 1)


def _split(x: Upgrade) -> None:
    x.to_input("split", 1)
    if not any(x.inputs[1:]):
        x.attributes["num_outputs"] = len(x.outputs)


def _softmax(x: Upgrade) -> None:
    """Flatten around the operator: before opset 13 it took all axes from `axis` on as one."""
    axis = x.attributes.get("axis", 1)
    x.attributes["axis"] = -1
    if axis != -1 and axis + 1 != x.first.rank:
        x.before = [
            x.extra_layer("Shape", (x.inputs[0],)),
            x.extra_layer("Flatten", (x.inputs[0],), axis=axis),
        ]
        flat = x.graph._unique_name(f"{x.layer.name}/flat")
        x.after = [
            x.extra_layer("Reshape", (flat, *x.before[0].outputs), x.outputs[0], allowzero=1)
        ]
        x.inputs, x.outputs = list(x.before[1].outputs), (flat,)


def _resize(x: Upgrade) -> None:
    if x.layer.version < 11:
        x.to_input("scales", 1, np.float32)
        x.op, x.inputs = "Resize", [x.inputs[0], "", *x.inputs[1:]]
        x.attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        if (scales := x.tensors[x.inputs[-1]].value) is not None and scales.max(initial=0) <= 1:
            x.attributes["nearest_mode"] = "ceil"  # as onnxruntime shrinks at this opset
        if x.attributes.get("mode") == "bilinear":
            x.attributes["mode"] = "linear"
    how = [x.attributes.get(name) for name in ("coordinate_transformation_mode", "nearest_mode")]
    if (
        how == ["tf_half_pixel_for_nn", "floor"]
        and x.attributes.get("mode", "nearest") == "nearest"
    ):
        x.attributes["coordinate_transformation_mode"] = "half_pixel"
        x.attributes["nearest_mode"] = "round_prefer_ceil"
    x.inputs[1:] = ["" if n and x.tensors[n].shape == (0,) else n for n in x.inputs[1:]]


def _cast_like(x: Upgrade) -> None:
    if (dtype := x.tensors[x.layer.reads[-1]].dtype) is not None and len(x.layer.reads) == 2:
        x.op, x.inputs, x.attributes["to"] = "Cast", x.inputs[:1], np_dtype_to_tensor_dtype(dtype)


def _gemm(x: Upgrade) -> None:
    """Decompose a Gemm whose first input is no matrix, which opset 29 allows, around a MatMul."""
    if x.layer.version < 29 or x.first.rank == 2 or len(x.inputs) < 2 or x.first.dtype is None:
        return
    (a, b, c, *_), get, x.attributes = (*x.inputs, ""), x.attributes.get, {}
    steps: list[Layer] = []

    def step(op: str, *inputs: str, **attributes: Any) -> str:
        steps.append(x.extra_layer(op, inputs, **attributes))
        return steps[-1].outputs[0]

    def scaled(name: str, factor: str) -> str:
        if get(factor, 1) == 1:
            return name
        return step("Mul", name, x.constant(factor, np.asarray(get(factor), x.first.dtype)))

    if get("transA") and x.first.rank != 1:
        a = step("Einsum", a, equation="...ij->...ji")
    product = step("MatMul", a, step("Transpose", b, perm=[1, 0]) if get("transB") else b)
    main, result = steps[-1], scaled(product, "alpha")
    if c and get("beta", 1):
        result = step("Add", result, scaled(c, "beta"))
    step("Identity", result)
    steps[-1] = steps[-1].clone(outputs=x.outputs)
    x.op, x.inputs, x.outputs = main.op, list(main.inputs), main.outputs
    x.before, x.after = steps[: steps.index(main)], steps[steps.index(main) + 1 :]


def _group_norm(x: Upgrade) -> None:
    """Expand a scale and bias per group, as before opset 21, to one per channel."""
    (_, channels, *_), groups = (*(x.first.shape or ()), None, None), x.attributes.get("num_groups")
    for slot, name in enumerate(x.inputs[1:], 1):
        if name and groups and isinstance(channels, int) and x.tensors[name].shape == (groups,):
            operands = {"Unsqueeze": [1], "Expand": [groups, channels // groups], "Reshape": [-1]}
            for op, operand in operands.items():
                x.adapt_input(slot, op, operand)


def _scalars(*slots: int) -> Callable[[Upgrade], None]:
    """An upgrade that makes these inputs scalars, where an exporter gave a list of one."""

    def change(x: Upgrade) -> None:
        for slot in slots:
            if (name := x.layer.input(slot)) and x.tensors[name].rank != 0:
                x.adapt_input(slot, "Reshape", [])

    return change


def _scatter(x: Upgrade) -> None:
    x.op = "ScatterElements"


def _batch_norm(x: Upgrade) -> None:
    if x.attributes.get("spatial", 1):
        x.attributes.pop("spatial", None)


def _roi_align(x: Upgrade) -> None:
    x.attributes["coordinate_transformation_mode"] = "output_half_pixel"


def _grid_sample(x: Upgrade) -> None:
    x.attributes["mode"] = x.attributes.get("mode", "bilinear").removeprefix("bi")


def _dft(x: Upgrade) -> None:
    _scalars(1, 2)(x)
    if x.layer.version < 20:
        x.attributes.setdefault("axis", 1)
        x.to_input("axis", 2)


def _stft(x: Upgrade) -> None:
    """Add a real signal's last axis, which PyTorch leaves out and onnxruntime does not need."""
    if x.first.rank in (2, None):
        x.adapt_input(0, "Reshape", [0, 0, -1])
    _scalars(1, 3)(x)


_ALWAYS = 10_000

_CHANGES: dict[str, tuple[int, Callable[[Upgrade], None]]] = {
    # operator: the first opset that needs no change, and the change
    **{f"Reduce{kind}": (18, _integers("axes")) for kind in REDUCTIONS.split()},
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), (13, _softmax)),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), (13, _integers("axes"))),
    **dict.fromkeys(("CumProd", "CumSum"), (_ALWAYS, _scalars(1))),
    **{f"{kind}Window": (_ALWAYS, _scalars(0)) for kind in ("Blackman", "Hamming", "Hann")},
    "BatchNormalization": (9, _batch_norm),
    "CastLike": (_ALWAYS, _cast_like),
    "Clip": (11, _clip),
    "DFT": (_ALWAYS, _dft),
    "Dropout": (12, lambda x: x.to_input("ratio", 1, np.float32)),
    "Gemm": (_ALWAYS, _gemm),
    "GridSample": (20, _grid_sample),
    "GroupNormalization": (21, _group_norm),
    "MelWeightMatrix": (_ALWAYS, _scalars(0, 1, 2, 3, 4)),
    "Pad": (11, _pad),
    "Range": (_ALWAYS, _scalars(0, 1, 2)),
    "Resize": (_ALWAYS, _resize),
    "RoiAlign": (16, _roi_align),
    "Scatter": (_ALWAYS, _scatter),
    "Slice": (10, _integers("starts", "ends", "axes")),
    "Split": (18, _split),
    "STFT": (_ALWAYS, _stft),
    "TopK": (10, _top_k),
    "Upsample": (11, _resize),
}

_NOT_UPGRADED = {"If", "Loop", "Scan", "SequenceMap"}
"""The operators that are not upgraded, because their subgraphs are written in their own opset."""


def upgrade_opset(layer: Layer, graph: Graph, tensors: dict[str, Tensor]) -> list[Layer]:
    """Rewrite a layer as the equivalent layers of the graph's opset."""
    if layer.domain or layer.op in _NOT_UPGRADED:
        return [layer]
    until, change = _CHANGES.get(layer.op, (0, None))
    changes: list[Callable[[Upgrade], None]] = (
        [modernise] if layer.version < FIRST_MODERN_OPSET else []
    )
    changes += [change] if change and layer.version < until else []
    if not changes or not layer.input(0) or not layer.outputs:
        return [layer if layer.version == graph.opset else layer.clone(version=graph.opset)]
    x = Upgrade(layer, graph, tensors)
    try:
        for each in changes:
            each(x)
    except BAD_OPERAND_ERRORS as error:
        raise ModelError(
            f"{layer!r} has a missing or wrong attribute: {one_line(error)}"
        ) from error
    upgraded = layer.clone(
        op=x.op,
        inputs=tuple(x.inputs),
        outputs=x.outputs,
        attributes=x.attributes,
        version=graph.opset,
    )
    return [*x.before, upgraded, *x.after]
