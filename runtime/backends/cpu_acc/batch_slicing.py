"""Takes a large batch through a run of layers a slice at a time, so that it stays in the cache."""

import itertools
from collections import ChainMap
from collections.abc import Container, Iterator, Sequence

from ...graph import Layer, Tensor, Tensors
from ..interface import Segment
from .lowerings import lower
from .lowerings.strided import copy
from .program import Program, Scope, places_in_concats

CACHED_BYTES = 6 << 20
"""A layer that reads and writes more than this is likely to wait for main memory."""
_MOST_SLICES = 32
"""Each is planned by itself."""

_FILTERING = {"Conv", "ConvTranspose", "FusedConv"}
_IMAGE_BY_IMAGE = _FILTERING | {
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"),
    *("Add", "BatchNormalization", "Concat", "Div", "Mul", "PRelu", "Sub", "Sum"),
    *("Clip", "FusedActivation", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu"),
    *("Sigmoid", "Swish", "Tanh"),
}


def _varying(layer: Layer, tensors: Tensors) -> list[str]:
    return [name for name in (*layer.reads, *layer.writes) if tensors[name].value is None]


def _traffic(layer: Layer, tensors: Tensors) -> int:
    return sum(tensors[name].nbytes for name in _varying(layer, tensors))


def _batch(layer: Layer, tensors: Tensors) -> int:
    """The size of the layer's first axis, if it treats each entry of it alike and apart; else 1."""
    shape = tensors[layer.outputs[0]].dims if layer.op in _IMAGE_BY_IMAGE else ()
    if len(shape) < 3 or not all(shape):
        return 1
    for slot, name in enumerate(layer.inputs):
        if name and not (slot == 1 and layer.op in _FILTERING):
            tensor = tensors[name]
            first = tensor.dims[0] if tensor.rank == len(shape) else 1
            if first != (shape[0] if tensor.value is None else 1):
                return 1
    return shape[0]


def _runs(layers: Sequence[Layer], tensors: Tensors) -> Iterator[tuple[list[Layer], list[range]]]:
    """All the layers, in runs, each with its slices of the batch; none if it is to run whole."""
    for batch, group in itertools.groupby(layers, lambda layer: _batch(layer, tensors)):
        run = list(group)
        traffic = [_traffic(layer, tensors) for layer in run] if batch > 1 else []
        heavy = [i for i, size in enumerate(traffic) if size > CACHED_BYTES]
        if len(heavy) < 2:
            yield run, []
            continue
        # Light layers at the end run whole, which reads their weights once for all the batch.
        size = max(-(-batch // _MOST_SLICES), batch * CACHED_BYTES // max(traffic))
        yield run[: heavy[-1] + 1], [range(batch)[i : i + size] for i in range(0, batch, size)]
        yield run[heavy[-1] + 1 :], []


def lower_layers(program: Program, segment: Segment) -> Iterator[Layer]:
    """Lower a segment, giving each layer when its steps, or a slice of them, have been added."""
    last_read = {name: layer for layer in segment.layers for name in layer.reads}
    for run, slices in _runs(segment.layers, segment.tensors):
        if slices and program.tuning.slice_batches:
            members = {*run, None}
            read_later = {x.outputs[0] for x in run if last_read.get(x.outputs[0]) not in members}
            yield from _in_slices(program, run, slices, read_later.union(segment.outputs))
        else:
            for layer in run:
                lower(program, layer)
                yield layer


def _in_slices(
    program: Program, run: Sequence[Layer], slices: Sequence[range], read_later: Container[str]
) -> Iterator[Layer]:
    tensors = program.tensors
    names = {name for layer in run for name in _varying(layer, tensors)}
    inputs = names - {name for layer in run for name in layer.writes}
    for images in slices:
        small = {x: Tensor((len(images), *tensors[x].dims[1:]), tensors[x].dtype) for x in names}
        views = {name: program.view(name).sliced(0, images) for name in inputs}
        sliced = ChainMap(small, tensors)  # type: ignore[arg-type]
        scope = Scope(sliced, views, places_in_concats(run, sliced))
        for layer in run:
            name = layer.outputs[0]
            with program.within(scope):
                lower(program, layer)
                result = program.view(name)
            if name in read_later:
                copy(program, result, program.output(name, result.order).sliced(0, images))
            yield layer
