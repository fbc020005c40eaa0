"""Collects the launches of one segment, and gives the operators the layouts that they ask for."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ...graph import Layer, Shape, Tensors
from .launch import Argument, Launch
from .product import Product
from .programs import Program
from .views import View, quads, walk

Packing = Callable[[NDArray[Any]], NDArray[Any]]

_BY_SIZE = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}


class Target(Protocol):
    """What lowering needs from the device."""

    def upload(self, key: Hashable | None, make: Callable[[], NDArray[Any]]) -> View:
        """A dense view of what `make` gives. Plans share what has the same key."""

    def multiply(self, product: Product) -> list[Launch]: ...


class Builder:
    """Each tensor is written once, so a view stays true for as long as anything reads it."""

    def __init__(self, tensors: Tensors, target: Target) -> None:
        self.tensors, self._target = tensors, target
        self.views: dict[str, View] = {}
        self.launches: list[Launch] = []
        self.fault = View.dense([1], np.dtype(np.int32))
        """Zero, or one more than the index in `fault_messages` of a kernel's complaint."""
        self.fault_messages: list[str] = []
        self._in_quads: dict[View, View] = {}

    def view(self, name: str) -> View:
        if name not in self.views:
            self.views[name] = self.packed(name, "as it is", lambda value: value)
        return self.views[name]

    def optional(self, layer: Layer, slot: int) -> View | None:
        return self.view(layer.input(slot)) if layer.input(slot) else None

    def packed(self, name: str, how: Hashable, pack: Packing) -> View:
        """A constant, rearranged on the host. `how` tells one packing of it from another."""
        return self.derived([name], how, lambda: pack(np.asarray(self.tensors[name].value)))

    def derived(
        self, names: Sequence[str], how: Hashable, make: Callable[[], NDArray[Any]]
    ) -> View:
        """An array made from the constants `names`, once for all plans if they allow it."""
        per_plan = any(self.tensors[name].per_plan for name in names)
        return self._target.upload(None if per_plan else (*names, how), make)

    def scalar(self, value: float, dtype: np.dtype[Any]) -> View:
        return self.derived((), (value, dtype), lambda: np.array(value, dtype))

    def output_shape(self, layer: Layer) -> Shape:
        return self.tensors[layer.outputs[0]].dims

    def launch(self, program: Program, kernel: str, items: int, *arguments: Argument) -> None:
        if items:
            self.launches.append(Launch(program, kernel, items, arguments))

    def move(self, kernel: str, items: int, out: View, *arguments: Argument) -> None:
        """Launch a kernel of movement.cl."""
        element = _BY_SIZE[out.dtype.itemsize]
        program = Program.of("strided", "movement", T=element, T4=f"{element}4")
        self.launch(program, kernel, items, out, *arguments)

    def multiply(self, product: Product) -> None:
        self.launches += self._target.multiply(product)

    def copy(self, source: View, to: View) -> View:
        self.move("copy", to.size, to, source, walk(to, source.broadcast(to.shape)))
        return to

    def dense(self, view: View) -> View:
        return view if view.is_dense else self.copy(view, View.dense(view.shape, view.dtype))

    def reshaped(self, view: View, shape: Sequence[int]) -> View:
        return view.reshaped(shape) or self.dense(view).viewed(*shape)

    def in_quads(self, view: View) -> View:
        """The view itself if it is in quads; else a dense copy, its last axis padded with zeros."""
        if view.is_in_quads:
            return view
        if view not in self._in_quads:
            length, last = view.shape[-1], view.rank - 1
            out = self._in_quads[view] = View.dense((*view.shape[:-1], quads(length)))
            place = replace(view, strides=(*[0] * last, 1))
            starts = [each.sliced(last, range(0, length, 4)) for each in (out, view, place)]
            arguments = view, walk(*starts), length, view.strides[-1]
            self.move("copy_to_quads", math.prod(starts[0].shape), out, *arguments)
        return self._in_quads[view]

    def complaint(self, message: str) -> int:
        """The number that a kernel leaves in `fault` to fail the inference with `message`."""
        self.fault_messages.append(message)
        return len(self.fault_messages)


def padded(array: NDArray[Any], *axes: int) -> NDArray[Any]:
    """With zeros up to a multiple of four along each of `axes`, which count from the end."""
    widths = [(0, -size % 4 * (i - array.ndim in axes)) for i, size in enumerate(array.shape)]
    return np.pad(array, widths) if any(after for _, after in widths) else array
