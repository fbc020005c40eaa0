"""Takes a large batch through a run of layers a slice at a time, so that it stays in the cache."""

import itertools
from collections import ChainMap
from collections.abc import Container, Iterator, Sequence

from ...graph import Layer, Tensor, Tensors
from ...graph.sizes import Indices, example, is_below, is_symbolic, require
from ..interface import Segment
from .bands import lower_in_bands
from .lowerings import lower
from .lowerings.strided import copy
from .program import Program, TensorBindings, concat_regions
from .view import View

CACHED_BYTES = 6 << 20
"""A layer that reads and writes more than this is likely to wait for main memory."""
_MAX_SLICES = 32
"""Bounds the time to plan, as each slice is lowered by itself."""

_CONVOLUTIONS = {"Conv", "ConvTranspose", "FusedConv"}
_PER_IMAGE_OPS = _CONVOLUTIONS | {
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"),
    *("Add", "BatchNormalization", "Concat", "Div", "Mul", "PRelu", "Sub", "Sum"),
    *("Clip", "FusedActivation", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu"),
    *("Sigmoid", "Swish", "Tanh"),
}


def _non_constants(layer: Layer, tensors: Tensors) -> list[str]:
    return [name for name in (*layer.reads, *layer.writes) if tensors[name].value is None]


def _bytes_moved(layer: Layer, tensors: Tensors) -> int:
    """The bytes that a layer reads and writes, constants apart."""
    return sum(tensors[name].nbytes for name in _non_constants(layer, tensors))


def _sliceable_batch_size(layer: Layer, tensors: Tensors) -> int:
    """The layer's batch size if it treats each image independently and alike; else 1."""
    shape = tensors[layer.outputs[0]].dims if layer.op in _PER_IMAGE_OPS else ()
    if len(shape) < 3 or not all(shape):
        return 1
    for slot, name in enumerate(layer.inputs):
        if name and not (slot == 1 and layer.op in _CONVOLUTIONS):
            tensor = tensors[name]
            first = tensor.dims[0] if tensor.rank == len(shape) else 1
            if first != (shape[0] if tensor.value is None else 1):
                return 1
    return shape[0]


def _split_into_runs(
    layers: Sequence[Layer], tensors: Tensors
) -> Iterator[tuple[list[Layer], list[Indices]]]:
    """Group the layers into runs, each with its slices of the batch (none to run it whole)."""
    for batch, group in itertools.groupby(
        layers, lambda layer: _sliceable_batch_size(layer, tensors)
    ):
        run = list(group)
        traffic = [_bytes_moved(layer, tensors) for layer in run] if run[1:] and batch > 1 else []
        heavy = [i for i, size in enumerate(traffic) if is_below(CACHED_BYTES, size)]
        if len(heavy) < 2:
            yield run, []
            continue
        # Light layers at the end run whole, which reads their weights once for all the batch.
        yield run[: heavy[-1] + 1], _slices(batch, max(traffic, key=example) // batch)
        yield run[heavy[-1] + 1 :], []


def _slices(batch: int, image_bytes: int) -> list[Indices]:
    """Slices of one size, and then the rest. Of a symbolic batch, some may lie beyond the end."""
    size = max(-(-example(batch) // _MAX_SLICES), CACHED_BYTES // example(image_bytes))
    require(size == 1 or image_bytes <= 2 * example(image_bytes))
    whole = count = batch // size
    if is_symbolic([whole]):
        count = min(_MAX_SLICES, 2 * example(whole) + 1)
        require(whole <= count)
    rest = Indices(whole * size, batch % size)
    return [Indices(i * size, size) for i in range(count)] + [rest] * bool(rest)


def lower_layers(program: Program, segment: Segment) -> Iterator[Layer]:
    """Lower a segment, yielding each layer once its steps, or those of one slice, are added."""
    last_read = {name: layer for layer in segment.layers for name in layer.reads}
    for run, slices in _split_into_runs(segment.layers, segment.tensors):
        if slices and program.config.slice_batches:
            members = {*run, None}
            read_later = {x.outputs[0] for x in run if last_read.get(x.outputs[0]) not in members}
            yield from _lower_in_slices(program, run, slices, read_later.union(segment.outputs))
        else:
            yield from lower_in_bands(program, run)


def _lower_in_slices(
    program: Program, run: Sequence[Layer], slices: Sequence[Indices], read_later: Container[str]
) -> Iterator[Layer]:
    """Lower a run once for each slice, and copy what is read later into full-size tensors."""
    tensors = program.tensors
    names = {name for layer in run for name in _non_constants(layer, tensors)}
    inputs = names - {name for layer in run for name in layer.writes}
    for images in slices:
        small = {x: Tensor((images.count, *tensors[x].dims[1:]), tensors[x].dtype) for x in names}
        views = {name: _images_of(program.view(name), images) for name in inputs}
        sliced = ChainMap(small, tensors)  # type: ignore[arg-type]
        bindings = TensorBindings(sliced, views, concat_regions(run, sliced))
        for layer in run:
            name = layer.outputs[0]
            with program.when(tensors[name].dims[0] - images.stop + 1):
                with program.using_bindings(bindings):
                    lower(program, layer)
                    result = program.view(name)
                if name in read_later:
                    copy(program, result, _images_of(program.output(name, result.order), images))
            yield layer


def _images_of(view: View, images: Indices) -> View:
    """A slice of a batch, which is not checked to lie within it."""
    shape = (images.count, *view.shape[1:])
    return view.strided(shape, view.strides, images.start * view.strides[0])
