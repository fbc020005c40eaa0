"""RNN, GRU and LSTM. `onnx.reference` ignores their lengths, clipping and activations."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ...graph import Layer
from ...graph.quantised import rounds_state
from ...graph.variables import CELL_CLIP
from .kernel import Array, Kernels

Function = Callable[[Any], Any]

_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    # the function, and the defaults of its alpha and beta if it has them
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "affine": (lambda a, b, x: a * x + b, (1.0, 0.0)),
    "leakyrelu": (lambda a, x: np.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda a, x: np.where(x > a, x, 0), (1.0,)),
    "scaledtanh": (lambda a, b, x: a * np.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "elu": (lambda a, x: np.where(x < 0, a * np.expm1(x), x), (1.0,)),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _activations(layer: Layer) -> Iterator[Function]:
    """Yield the layer's activation functions. Those with an alpha or beta take the next one."""
    given = [iter(layer.attributes.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    for name in layer.attributes.get("activations") or _USUAL[layer.op] * 2:
        function, defaults = _ACTIVATIONS[name.lower()]
        yield partial(function, *(next(x, d) for x, d in zip(given, defaults, strict=False)))


def _in_256_steps(x: Array) -> Any:
    """The values that DynamicQuantizeLinear stands for."""
    low = x.min(initial=0)
    scale = (x.max(initial=0) - low) / 255 or 1
    zero = np.rint(-low / scale)
    return (np.clip(np.rint(x / scale) + zero, 0, 255) - zero) * scale


class _Cell:
    """The recurrent cell of one direction. `step` maps x @ W + Wb, h and c to the new (h, c)."""

    def __init__(self, layer: Layer, functions: list[Function], r: Array, rb: Any, p: Any) -> None:
        self._get, self._functions = layer.attributes.get, functions
        self._r, self._rb, self._p = r.T, rb, p
        self._rounded = _in_256_steps if rounds_state(layer) else np.asarray
        self.step = getattr(self, f"_{layer.op.lower()}")

    def _apply(self, index: int, x: Any) -> Any:
        limit = self._get("clip")
        return self._functions[index](x if limit is None else np.clip(x, -limit, limit))

    def _rnn(self, x: Array, h: Array, c: Array) -> tuple[Any, Any]:
        return self._apply(0, x + h @ self._r + self._rb), c

    def _gru(self, x: Array, h: Array, c: Array) -> tuple[Any, Any]:
        (xz, xr, xn), (hz, hr, hn) = np.split(x, 3, 1), np.split(h @ self._r + self._rb, 3, 1)
        update, reset = self._apply(0, xz + hz), self._apply(0, xr + hr)
        if self._get("linear_before_reset"):
            hn = reset * hn
        else:
            hn = (reset * h) @ np.split(self._r, 3, 1)[2] + np.split(self._rb, 3)[2]
        return (1 - update) * self._apply(1, xn + hn) + update * h, c

    def _lstm(self, x: Array, h: Array, c: Array) -> tuple[Any, Any]:
        i, o, f, g = np.split(x + self._rounded(h) @ self._r + self._rb, 4, 1)
        pi, po, pf = np.split(self._p, 3)
        admit = self._apply(0, i + pi * c)
        keep = 1 - admit if self._get("input_forget") else self._apply(0, f + pf * c)
        c = keep * c + admit * self._apply(1, g)
        c = np.clip(c, -limit, limit) if (limit := self._get(CELL_CLIP)) else c
        return self._apply(0, o + po * c) * self._functions[2](c), c


def _run(layer: Layer, *inputs: Any) -> tuple[Array, ...]:
    x, w, r = inputs[:3]
    bias, lengths, *states, peepholes = (*inputs[3:], *[None] * 5)[:5]
    batch_first, count, dtype = layer.attributes.get("layout"), len(_USUAL[layer.op]), x.dtype
    if batch_first:
        x, states = x.swapaxes(0, 1), [s if s is None else s.swapaxes(0, 1) for s in states]
    x = x.astype(np.promote_types(dtype, np.float32))
    (steps, batch, _), (directions, gates, size) = x.shape, r.shape
    lengths = np.full(batch, steps) if lengths is None else lengths
    bias = np.zeros((directions, 2 * gates), x.dtype) if bias is None else bias
    peepholes = np.zeros((directions, 3 * size), x.dtype) if peepholes is None else peepholes
    h, c = (np.zeros((directions, batch, size), x.dtype) + (0 if s is None else s) for s in states)
    kept = steps if layer.outputs[0] else 0  # a sequence that is not wanted was never measured
    y, functions = np.zeros((kept, *h.shape), x.dtype), list(_activations(layer))
    for d in range(directions):
        cell = _Cell(layer, functions[d * count :], r[d], bias[d, gates:], peepholes[d])
        backwards = d or layer.attributes.get("direction") == "reverse"
        for t in range(steps)[:: -1 if backwards else 1]:
            live = t < lengths
            projected = x[t, live] @ w[d].T + bias[d, :gates]
            h[d, live], c[d, live] = cell.step(projected, h[d, live], c[d, live])
            y[t : t + 1, d, live] = h[d, live]
    if batch_first:
        y, h, c = y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)
    return tuple(result.astype(dtype) for result in (y, h, c))


KERNELS: Kernels = dict.fromkeys(_USUAL, lambda layer: partial(_run, layer))
