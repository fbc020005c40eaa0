"""Arithmetic, comparisons, casts and activations, with broadcasting."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Activation, Layer, Tensors
from ....graph.sizes import example
from ..jit import BOOL, Value, fma
from ..kernels import formulas
from ..kernels.epilogue import ACTIVATIONS
from ..kernels.halves import FROM_HALF, TO_HALF
from ..program import Program
from ..view import View
from .rule import ALL_BUT_FIRST_INPUT, COMPUTABLE, INTEGERS, MOVABLE, NUMBERS, Lowering
from .strided import apply

_FORMULAS = (
    formulas.FLOAT_FORMULAS
    | formulas.NUMERIC_FORMULAS
    | formulas.BITWISE_FORMULAS
    | formulas.ANY_TYPE_FORMULAS
)

_ATTRIBUTES: dict[str, dict[str, float]] = {
    "Celu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
    "IsInf": {"detect_positive": 1, "detect_negative": 1},
    "Selu": {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875},
    "ThresholdedRelu": {"alpha": 1.0},
}
"""The attributes that a formula takes after the inputs, with their defaults."""

_TRANSCENDENTAL_CYCLES = 1.5


def output_like(program: Program, name: str, inputs: Sequence[View]) -> View:
    """An output in the memory order of its largest input, so that layouts carry through."""
    shape = program.tensors[name].dims
    model = max(inputs, key=lambda view: (example(view.size), view.buffer.array is None))
    return program.output(name, model.order if model.rank == len(shape) else None)


def _formula(program: Program, layer: Layer) -> None:
    inputs = [program.view(name) for name in layer.inputs]
    out = output_like(program, layer.outputs[0], inputs)
    for name, default in _ATTRIBUTES.get(layer.op, {}).items():
        inputs.append(program.scalar(layer.attributes.get(name, default)))
    cycles = _TRANSCENDENTAL_CYCLES if layer.op in formulas.FLOAT_FORMULAS else 0.3
    apply(program, _FORMULAS[layer.op], out, *inputs, cycles=cycles)


def _variadic(program: Program, layer: Layer) -> None:
    first, *rest = inputs = [program.view(name) for name in layer.inputs]
    out = output_like(program, layer.outputs[0], inputs)
    for view in rest:
        apply(program, _FORMULAS.get(layer.op, operator.add), out, first, view)
        first = out
    if layer.op == "Mean":
        apply(program, formulas.divide, out, first, program.scalar(len(inputs)))
    elif not rest:
        apply(program, formulas.identity, out, first)


def _power(program: Program, layer: Layer) -> None:
    x, exponent = program.view(layer.inputs[0]), program.tensors[layer.inputs[1]].value
    if exponent is not None and exponent.size == 1 and exponent.item() in formulas.POWERS:
        out = output_like(program, layer.outputs[0], [x])
        apply(program, formulas.POWERS[exponent.item()], out, x)
    else:
        _formula(program, layer)


def _check_power(layer: Layer, tensors: Tensors) -> str | None:
    dtype = tensors[layer.inputs[0]].dtype
    return None if dtype == np.float32 else f"it has no Pow kernel for {dtype}"


def _modulo(program: Program, layer: Layer) -> None:
    inputs = [program.view(name) for name in layer.inputs]
    formula = formulas.remainder if layer.attributes.get("fmod") else formulas.modulo
    apply(program, formula, output_like(program, layer.outputs[0], inputs), *inputs, cycles=8)


def _cast(program: Program, layer: Layer) -> None:
    x, name = program.view(layer.inputs[0]), layer.outputs[0]
    if x.dtype == program.tensors[name].dtype:
        program.bind(name, x)
        return
    out, bits = output_like(program, name, [x]), np.dtype("uint16")
    if x.dtype.name in FROM_HALF:
        apply(program, FROM_HALF[x.dtype.name], out, replace(x, dtype=bits), cycles=1)
    elif out.dtype.name in TO_HALF:
        apply(program, TO_HALF[out.dtype.name], replace(out, dtype=bits), x, cycles=1)
    else:
        apply(program, formulas.identity, out, x)


def _check_cast(layer: Layer, tensors: Tensors) -> str | None:
    source, dtype = tensors[layer.inputs[0]].dtype, tensors[layer.outputs[0]].dtype
    # By way of float32, a float64 would be rounded twice.
    to_half = dtype in MOVABLE and source in COMPUTABLE - {np.dtype("float64")}
    fits = dtype in COMPUTABLE or dtype == source or to_half
    return None if fits else f"it cannot cast to {dtype}"


def activate(program: Program, activation: Activation, x: View, out: View) -> None:
    """Add a step that applies an activation to `x`, into `out`."""
    parameters = map(program.scalar, (activation.alpha, activation.beta))
    cycles = 0.3 if activation.kind == "clip" else _TRANSCENDENTAL_CYCLES
    apply(program, ACTIVATIONS[activation.kind], out, x, *parameters, cycles=cycles)


def _activation(program: Program, layer: Layer) -> None:
    x, activation = program.view(layer.inputs[0]), Activation.of(layer, program.tensors)
    if activation is None:
        raise ValueError("it is not an activation")
    activate(program, activation, x, output_like(program, layer.outputs[0], [x]))


def _clip(program: Program, layer: Layer) -> None:
    x = program.view(layer.inputs[0])
    limits: Any = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    bounds = [
        program.view(name).strided((), ()) if name else program.scalar(limit, x.dtype)
        for name, limit in zip(
            (layer.input(1), layer.input(2)), (limits.min, limits.max), strict=True
        )
    ]
    apply(program, Value.clip, output_like(program, layer.outputs[0], [x]), x, *bounds)


def _batch_norm(program: Program, layer: Layer) -> None:
    x, epsilon = program.view(layer.inputs[0]), layer.attributes.get("epsilon", 1e-5)

    def folded() -> NDArray[np.float32]:
        scale, bias, mean, variance = (program.value(n).astype(float) for n in layer.inputs[1:])
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + epsilon)
            return np.array([factor, bias - mean * factor], np.float32)

    both = program.packed(("batch norm", epsilon), layer.inputs[1:], folded)
    shape = (both.shape[1], *[1] * (x.rank - 2))
    pair = (both.strided(shape, [4] * len(shape), skip) for skip in (0, both.strides[0]))
    apply(program, fma, output_like(program, layer.outputs[0], [x]), x, *pair)


def _check_batch_norm(layer: Layer, tensors: Tensors) -> str | None:
    return "it does not train" if layer.attributes.get("training_mode") else None


_ACTIVATIONS = "FusedActivation Gelu HardSigmoid HardSwish LeakyRelu Relu Sigmoid Swish Tanh"

LOWERINGS = {
    **dict.fromkeys(formulas.FLOAT_FORMULAS, Lowering(_formula)),
    **dict.fromkeys(formulas.NUMERIC_FORMULAS, Lowering(_formula, NUMBERS)),
    **dict.fromkeys(formulas.BITWISE_FORMULAS, Lowering(_formula, INTEGERS | {BOOL})),
    **dict.fromkeys(formulas.ANY_TYPE_FORMULAS, Lowering(_formula, COMPUTABLE)),
    **dict.fromkeys(("Max", "Min", "Sum"), Lowering(_variadic, NUMBERS)),
    **dict.fromkeys(("Cast", "CastLike"), Lowering(_cast, MOVABLE, check=_check_cast)),
    **dict.fromkeys(_ACTIVATIONS.split(), Lowering(_activation)),
    "Mean": Lowering(_variadic),
    "Pow": Lowering(_power, NUMBERS, check=_check_power),
    "Mod": Lowering(_modulo, NUMBERS),
    "Clip": Lowering(_clip, NUMBERS),
    "BatchNormalization": Lowering(
        _batch_norm, constants=ALL_BUT_FIRST_INPUT, check=_check_batch_norm
    ),
}
