"""Collects the steps of one segment, and converts tensors between layouts and float types."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ...graph import Layer, Shape, Tensors
from ...graph.sizes import Indices
from .chain import Chain
from .devices import Device
from .launch import Argument, Launch
from .norm_folding import FoldedNorm
from .options import Options
from .product import Precision, Product
from .programs import Program, type_macros
from .views import FLOAT, HALF, Block, View, round_up, walk

Packing = Callable[[NDArray[Any]], NDArray[Any]]
Arrays = Sequence[NDArray[Any]]

Step = Launch | Product | Chain
"""Products and chains become launches only after `fusion` has joined what it can."""

_C_TYPE_BY_SIZE = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}
_LARGEST_HALF = float(np.finfo(HALF).max)


class LoweringTarget(Protocol):
    """What lowering needs from the device."""

    device: Device
    options: Options

    def upload(self, key: Hashable | None, make: Callable[[], Arrays]) -> Sequence[View]:
        """Upload the arrays that `make` returns into one buffer, and return a dense view of each.

        Plans share uploads that have the same key. A key of None is never shared.
        """

    def can_run(self, launch: Launch) -> bool: ...


class Builder:
    """Accumulates a segment's steps, and tracks the device view of each tensor.

    Each tensor is written once, so a view stays valid for as long as anything reads it. A tensor of
    floats may be stored as float32 or as float16, whichever of the two the graph calls it.
    """

    def __init__(self, tensors: Tensors, target: LoweringTarget) -> None:
        self.tensors, self.device, self._target = tensors, target.device, target
        self.views: dict[str, View] = {}
        self.steps: list[Step] = []
        self.computed: dict[Hashable, View] = {}
        """Results by how they were made, so that nothing is made twice."""
        self._derived: dict[Hashable, Sequence[View]] = {}
        self.originals: dict[Block, View] = {}
        """For each dense copy that a reshape has made, the view that it copies."""
        self.host_layers: list[Layer] = []
        """The layers whose results follow from symbolic sizes. The host runs them at a resize."""
        self.deferred: dict[str, Callable[[], None]] = {}
        """Those of their results that the device can pick from a constant, and how it does."""
        self.uploads: dict[str, View] = {}
        """Their other results, and the sizes themselves, as far as the device reads them."""
        self.foldable: dict[Layer, FoldedNorm] = {}
        """The norms that a dense layer could take over, by the norm's layer."""
        self.folded: dict[Layer, FoldedNorm] = {}
        """Those that lowering has left to their dense layers, by that layer."""
        self.fault = View.dense([1], np.dtype(np.int32), Block(4, lasting=True))
        """The error flag that kernels write: 0, or 1 + an index into `fault_messages`."""
        self.fault_messages: list[str] = []

    def view(self, name: str) -> View:
        """Return a tensor's view. What the host knows is uploaded on first use."""
        tensor = self.tensors[name]
        if name not in self.views and name in self.deferred:
            self.deferred[name]()
        elif name not in self.views and tensor.value is None:
            block = Block(tensor.nbytes, lasting=True)
            view = View.dense(tensor.dims, np.dtype(tensor.dtype), block)
            self.views[name] = self.uploads[name] = view
        return self.views.get(name) or self.packed(name, "as it is", np.asarray)

    def is_known_to_host(self, name: str) -> bool:
        """Whether a tensor is a constant, or follows from sizes without the device."""
        return name not in self.views or name in self.uploads or name in self.deferred

    def optional(self, layer: Layer, slot: int) -> View | None:
        """Return the view of a layer's input, or None if that input is omitted."""
        return self.view(layer.input(slot)) if layer.input(slot) else None

    def view_as(self, name: str, dtype: np.dtype[Any]) -> View:
        """Return a tensor's view, stored as `dtype`. The host converts a constant."""
        tensor = self.tensors[name]
        if tensor.value is None or tensor.dtype == dtype:
            return self.converted(self.view(name), dtype)
        return self.packed(name, dtype.name, lambda value: narrowed(value, dtype))

    def packed(self, name: str, how: Hashable, pack: Packing) -> View:
        """Upload a constant after repacking it on the host. `how` is the packing's cache key."""
        return self.derived([name], how, lambda: pack(np.asarray(self.tensors[name].value)))

    def derived(
        self, names: Sequence[str], how: Hashable, make: Callable[[], NDArray[Any]]
    ) -> View:
        """Upload an array that is computed from the constants `names`.

        All plans share it, unless one of those constants differs between plans.
        """
        return self.derived_together(names, how, lambda: [make()])[0]

    def derived_together(
        self, names: Sequence[str], how: Hashable, make: Callable[[], Arrays]
    ) -> Sequence[View]:
        """Like `derived`, for several arrays that are to share a buffer."""
        key, per_plan = (*names, how), any(self.tensors[name].per_plan for name in names)
        if key not in self._derived:
            self._derived[key] = self._target.upload(None if per_plan else key, make)
        return self._derived[key]

    def scalar(self, value: float, dtype: np.dtype[Any]) -> View:
        return self.derived((), (value, dtype), lambda: np.array(value, dtype))

    def output_shape(self, layer: Layer) -> Shape:
        return self.tensors[layer.outputs[0]].dims

    def output_type(self, layer: Layer, narrow: bool) -> np.dtype[Any]:
        """Return the type in which to store a layer's result.

        `narrow` says that the option `float16` applies to it.
        """
        dtype = np.dtype(self.tensors[layer.outputs[0]].dtype)
        return HALF if dtype == FLOAT and narrow and self._target.options.float16 else dtype

    def are_narrow(self, names: Iterable[str]) -> bool:
        """Whether these tensors are all stored as float16, or are constants within its range."""
        repeated = {x.outputs[0]: x.inputs[0] for x in self.host_layers if x.op == "Expand"}
        return self._target.options.float16 and all(
            self.view(name).dtype == HALF
            if (value := self.tensors[name].value) is None
            else value.dtype.kind == "f" and np.abs(value).max(initial=0) <= _LARGEST_HALF
            for name in (repeated.get(name, name) for name in names)
        )

    def precision(self, layer: Layer) -> Precision:
        """Return the precision of the products in a layer."""
        half = self.output_type(layer, narrow=True) == HALF
        return Precision.on(self.device, half, self._target.options.fast_math)

    def launch(self, program: Program, kernel: str, items: int, *arguments: Argument) -> None:
        if items:
            self.steps.append(Launch(program, kernel, items, arguments))

    def launch_first_that_fits(self, launches: Iterable[Launch]) -> bool:
        """Add the first of some alternatives that the device can run. Return whether one can."""
        launch = next(filter(self._target.can_run, launches), None)
        self.steps += [launch] if launch else []
        return launch is not None

    def move(self, kernel: str, items: int, out: View, *arguments: Argument) -> None:
        """Launch a kernel of movement.cl."""
        program = Program.of("strided", "movement", T=_C_TYPE_BY_SIZE[out.dtype.itemsize])
        self.launch(program, kernel, items, out, *arguments)

    def copy(self, source: View, to: View) -> View:
        """Copy a view into another, which may have the other float type."""
        source = source.broadcast(to.shape)
        if to.dtype not in (FLOAT, HALF):
            self.move("copy", to.size, to, source, walk(to, source))
        elif to.size:
            self.steps.append(Chain(to, source))
        return to

    def converted(self, view: View, dtype: np.dtype[Any]) -> View:
        """Return a view of floats, stored as `dtype`."""
        if view.dtype == dtype:
            return view
        if (view, dtype) not in self.computed:
            self.computed[view, dtype] = self.copy(
                view, View.ordered(view.shape, view.order, dtype)
            )
        return self.computed[view, dtype]

    def dense(self, view: View, dtype: np.dtype[Any] | None = None) -> View:
        """Return the view in contiguous C order, adding a copy if it is not."""
        dtype = view.dtype if dtype is None else dtype
        ready = view.is_dense and view.dtype == dtype
        return view if ready else self.copy(view, View.dense(view.shape, dtype))

    def reshaped(self, view: View, shape: Sequence[int]) -> View:
        """Reshape a view, adding a copy if its strides do not allow the new shape.

        Exporters often merge axes only to part them again. That gives a view of the original, and
        `fusion` drops the copy if nothing else reads it.
        """
        if (result := view.reshaped(shape)) is None:
            result = self.dense(view).viewed(*shape)
            self.originals[result.block] = view
        elif original := self.originals.get(result.block):
            return result.before_copy(original) or result
        return result

    def aligned(self, view: View, dtype: np.dtype[Any], lanes: int = 4) -> View:
        """Return the view as `dtype`, with a last axis that reads as aligned vectors of `lanes`.

        If it is not so already, this adds a dense copy with the last axis padded with zeros.
        """
        if view.dtype == dtype and view.is_aligned(lanes):
            return view
        if (key := (view, dtype, lanes)) not in self.computed:
            length, last = view.shape[-1], view.rank - 1
            out = self.computed[key] = View.dense(
                (*view.shape[:-1], round_up(length, lanes)), dtype
            )
            place = replace(view, strides=(*[0] * last, 1))
            quads = Indices(0, out.shape[-1] // 4, 4)
            starts = [each.sliced(last, quads) for each in (out, view, place)]
            program = Program.of("strided", "to_quads", **type_macros(OUT=dtype, A=view.dtype))
            arguments = view, walk(*starts), length, view.strides[-1], int(view.is_aligned())
            self.launch(program, "copy_to_quads", math.prod(starts[0].shape), out, *arguments)
        return self.computed[key]

    def add_fault_message(self, message: str) -> int:
        """Register an error message, and return the code that a kernel writes to raise it."""
        self.fault_messages.append(message)
        return len(self.fault_messages)


def narrowed(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert an array as the kernels do: what is too large for float16 becomes infinite."""
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def padded(array: NDArray[Any], lanes: int, *axes: int) -> NDArray[Any]:
    """Zero-pad each of `axes` to a multiple of `lanes`. The axes are negative indices."""
    widths = [(0, 0)] * array.ndim
    for axis in axes:
        widths[axis] = (0, -array.shape[axis] % lanes)
    return np.pad(array, widths) if any(after for _, after in widths) else array
