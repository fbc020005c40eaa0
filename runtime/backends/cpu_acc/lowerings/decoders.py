"""The elementwise blocks of language models, each as one step: rotary embedding and the gate."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ....graph import Activation, Layer
from ..jit import Value, fma
from ..kernels.epilogue import ACTIVATIONS
from ..program import Program
from ..view import View
from .elementwise import output_like
from .rule import Lowering
from .strided import apply


def _rotated(x: Value, partner: Value, cos: Value, sin: Value, sign: Value) -> Value:
    return fma(x, cos, partner * sign * sin)


def _in_halves(view: View) -> View:
    """[..., size] as [..., 2, size / 2]."""
    half, step = view.shape[-1] // 2, view.strides[-1]
    return view.strided((*view.shape[:-1], 2, half), (*view.strides[:-1], half * step, step))


def _rotary(program: Program, layer: Layer) -> None:
    x, cos, sin = (_in_halves(program.view(name)) for name in layer.inputs)
    partner = x.sliced(x.rank - 2, range(1, -1, -1))
    signs = program.packed("signs", [], lambda: np.array([[-1], [1]], np.float32))
    out = _in_halves(program.output(layer.outputs[0]))
    apply(program, _rotated, out, x, partner, cos, sin, signs, cycles=0.5)


@cache
def _gated(kind: str) -> Callable[..., Value]:
    activate = ACTIVATIONS[kind]
    return lambda a, b, alpha, beta: activate(a, alpha, beta) * b


def _gate(program: Program, layer: Layer) -> None:
    (a, b), activation = map(program.view, layer.inputs), Activation.after(layer)
    parameters = map(program.scalar, (activation.alpha, activation.beta))
    out = output_like(program, layer.outputs[0], [a])
    apply(program, _gated(activation.kind), out, a, b, *parameters, cycles=2)


LOWERINGS = {"FusedGate": Lowering(_gate), "FusedRotary": Lowering(_rotary)}
