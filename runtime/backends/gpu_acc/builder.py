"""Collects the kernel launches of one segment, and converts tensors between layouts."""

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
from .views import View, round_up_to_quad, walk

Packing = Callable[[NDArray[Any]], NDArray[Any]]

_C_TYPE_BY_SIZE = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}


class LoweringTarget(Protocol):
    """What lowering needs from the device: uploading constants and configuring matrix products."""

    def upload(self, key: Hashable | None, make: Callable[[], NDArray[Any]]) -> View:
        """Upload the array that `make` returns, and return a dense view of it.

        Plans share uploads that have the same key. A key of None is never shared.
        """

    def multiply(self, product: Product) -> list[Launch]: ...


class Builder:
    """Accumulates a segment's launches, and tracks the device view of each tensor.

    Each tensor is written once, so a view stays valid for as long as anything reads it.
    """

    def __init__(self, tensors: Tensors, target: LoweringTarget) -> None:
        self.tensors, self._target = tensors, target
        self.views: dict[str, View] = {}
        self.launches: list[Launch] = []
        self.fault = View.dense([1], np.dtype(np.int32))
        """The error flag that kernels write: 0, or 1 + an index into `fault_messages`."""
        self.fault_messages: list[str] = []
        self._in_quads: dict[View, View] = {}

    def view(self, name: str) -> View:
        """Return a tensor's view. A constant is uploaded on first use."""
        if name not in self.views:
            self.views[name] = self.packed(name, "as it is", lambda value: value)
        return self.views[name]

    def optional(self, layer: Layer, slot: int) -> View | None:
        """Return the view of a layer's input, or None if that input is omitted."""
        return self.view(layer.input(slot)) if layer.input(slot) else None

    def packed(self, name: str, how: Hashable, pack: Packing) -> View:
        """Upload a constant after repacking it on the host. `how` is the packing's cache key."""
        return self.derived([name], how, lambda: pack(np.asarray(self.tensors[name].value)))

    def derived(
        self, names: Sequence[str], how: Hashable, make: Callable[[], NDArray[Any]]
    ) -> View:
        """Upload an array that is computed from the constants `names`.

        All plans share it, unless one of those constants differs between plans.
        """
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
        element = _C_TYPE_BY_SIZE[out.dtype.itemsize]
        program = Program.of("strided", "movement", T=element, T4=f"{element}4")
        self.launch(program, kernel, items, out, *arguments)

    def multiply(self, product: Product) -> None:
        self.launches += self._target.multiply(product)

    def copy(self, source: View, to: View) -> View:
        self.move("copy", to.size, to, source, walk(to, source.broadcast(to.shape)))
        return to

    def dense(self, view: View) -> View:
        """Return the view in contiguous C order, adding a copy if it is not."""
        return view if view.is_dense else self.copy(view, View.dense(view.shape, view.dtype))

    def reshaped(self, view: View, shape: Sequence[int]) -> View:
        """Reshape a view, adding a copy if its strides do not allow the new shape."""
        return view.reshaped(shape) or self.dense(view).viewed(*shape)

    def in_quads(self, view: View) -> View:
        """Return the view in a layout whose last axis reads as aligned vectors of four.

        If it is not in one already, this adds a dense copy with the last axis padded with zeros.
        """
        if view.is_in_quads:
            return view
        if view not in self._in_quads:
            length, last = view.shape[-1], view.rank - 1
            out = self._in_quads[view] = View.dense((*view.shape[:-1], round_up_to_quad(length)))
            place = replace(view, strides=(*[0] * last, 1))
            starts = [each.sliced(last, range(0, length, 4)) for each in (out, view, place)]
            arguments = view, walk(*starts), length, view.strides[-1]
            self.move("copy_to_quads", math.prod(starts[0].shape), out, *arguments)
        return self._in_quads[view]

    def add_fault_message(self, message: str) -> int:
        """Register an error message, and return the code that a kernel writes to raise it."""
        self.fault_messages.append(message)
        return len(self.fault_messages)


def pad_to_quads(array: NDArray[Any], *axes: int) -> NDArray[Any]:
    """Zero-pad each of `axes` to a multiple of four. The axes are negative indices."""
    widths = [(0, -size % 4 * (i - array.ndim in axes)) for i, size in enumerate(array.shape)]
    return np.pad(array, widths) if any(after for _, after in widths) else array
