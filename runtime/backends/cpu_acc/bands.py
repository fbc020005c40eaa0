"""Fuses depthwise convolutions with their neighbours, by taking an image through them in bands.

The tensors between such layers are large and cheap to compute, so memory sets their pace. Here
each holds only a band of lines, which stays in the cache. No line is computed twice, and the layers
take turns, so each is still timed by itself.
"""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...graph import Layer, Tensor, Tensors, Window
from ...graph.sizes import example, is_symbolic
from .jit import FLOAT32
from .lowerings import lower
from .lowerings.images import image, with_border
from .lowerings.strided import copy
from .processors import cache_sizes
from .program import Program, TensorBindings
from .view import View, channels_last

_CHAINED, _SPILLING, _BAND = 1 / 3, 3 / 4, 3 / 4
"""As shares of the threads' second-level caches: a tensor that is worth keeping in bands, one that
is worth a chain, and all the bands of a chain together."""
_MAX_BANDS = 32
"""Bounds the time to plan, as each band is lowered by itself."""
_FEW_CHANNELS = 4
_NARROW_LANES, _WHOLE_BYTES = 8, 6 << 20
"""With vectors no wider, arithmetic hides the cost of writing to the last-level cache. If its
bands overlap, a tensor up to that size is then laid out whole, so that no line has to be moved."""
_HEIGHT = 2
"""The axis along which bands are cut."""


def lower_in_bands(program: Program, layers: Sequence[Layer]) -> Iterator[Layer]:
    """Lower layers, yielding each once its steps, or those of one band, are added."""
    for chain in _chains(program, layers):
        sizes = (example(program.tensors[layer.outputs[0]].nbytes) for layer in chain[:-1])
        spills = any(size > _SPILLING * _cache_bytes(program) for size in sizes)
        if spills and any(_is_depthwise(layer, program.tensors) for layer in chain):
            yield from _lower_chain(program, chain)
        else:
            for layer in chain:
                lower(program, layer)
                yield layer


def _cache_bytes(program: Program) -> int:
    return cache_sizes().level_2 * program.config.threads


def _is_depthwise(layer: Layer, tensors: Tensors) -> bool:
    return tensors[layer.inputs[1]].dims[1] == 1 < layer.attributes.get("group", 1)


def _window(layer: Layer, tensors: Tensors) -> Window:
    return Window.of(layer, *(tensors[name].dims[2:] for name in layer.inputs[:2]))


def _can_join(layer: Layer, tensors: Tensors) -> bool:
    """Whether a layer convolves one image of a fixed size, with weights cheap to read again."""
    if layer.op not in ("Conv", "FusedConv") or layer.input(3) == layer.inputs[0]:
        return False
    x, filters = (tensors[name] for name in layer.inputs[:2])
    if x.rank != 4 or x.dtype != FLOAT32 or filters.nbytes > cache_sizes().level_2 // 8:
        return False
    if is_symbolic(x.dims[1:]):
        return False
    window = _window(layer, tensors)
    is_cheap = filters.dims[1] <= _FEW_CHANNELS or window.kernel == (1, 1)
    always_reads = max(window.before[0], window.after[0]) < window.kernel[0]
    return is_cheap and always_reads and x.dims[0] == 1


def _chains(program: Program, layers: Sequence[Layer]) -> list[list[Layer]]:
    """Group the layers. Within a group, each hands a large tensor to the next and to no other."""
    tensors = program.tensors
    chains: list[list[Layer]] = []
    for last, layer in zip([None, *layers], layers, strict=False):
        if (
            last is not None
            and program.config.slice_batches
            and layer.inputs[:1] == last.outputs
            and program.sole_readers.get(last.outputs[0]) is layer
            and _can_join(last, tensors)
            and _can_join(layer, tensors)
            and example(tensors[last.outputs[0]].nbytes) > _CHAINED * _cache_bytes(program)
        ):
            chains[-1].append(layer)
        else:
            chains.append([layer])
    return chains


def _lines_read(window: Window, lines: range) -> range:
    """The input lines that some output lines read, padding included."""
    start = lines.start * window.strides[0] - window.before[0]
    span = (window.kernel[0] - 1) * window.dilations[0] + 1
    return range(start, start + (len(lines) - 1) * window.strides[0] + span)


def _within(lines: range, height: int) -> range:
    return range(min(max(lines.start, 0), height), min(max(lines.stop, 0), height))


def _schedule(windows: Sequence[Window], bands: int, threads: int) -> list[list[range]]:
    """For each band, the new output lines of each layer: those that the next one needs by then."""
    schedule, done, height = [], [0] * len(windows), windows[-1].output[0]
    unit = threads if height >= bands * threads else 1  # so that threads get equal shares
    for band in range(1, bands + 1):
        ends = [min(height, -(-height // unit) * band // bands * unit)]
        for reader, writer in zip(windows[:0:-1], windows[-2::-1], strict=True):
            ends.insert(0, _within(_lines_read(reader, range(ends[0])), writer.output[0]).stop)
        schedule.append(list(map(range, done, ends)))
        done = ends
    return schedule


class _Lines:
    """The lines of a tensor that are still needed, in a buffer that is used for every band."""

    def __init__(self, shape: tuple[int, ...], capacity: int) -> None:
        self._buffer = View.dense((*shape[:2], capacity, shape[3]), FLOAT32, channels_last(4))
        self._held, self.shape = range(0), shape

    def advance(self, program: Program, wanted: range) -> None:
        """Hold `wanted` from now on, and move the lines that are there already to the top."""
        shift, kept = wanted.start - self._held.start, self._held.stop - wanted.start
        for start in range(0, kept, shift) if shift else ():  # in parts that do not overlap
            part = range(start, min(start + shift, kept))
            source = self._buffer.sliced(_HEIGHT, range(part.start + shift, part.stop + shift))
            copy(program, source, self._buffer.sliced(_HEIGHT, part))
        self._held = wanted

    def sliced(self, axis: int, lines: range) -> View:
        """A view of some of the lines that are held, by their numbers in the whole tensor."""
        top = self._held.start
        return self._buffer.sliced(axis, range(lines.start - top, lines.stop - top))


def _lower_chain(program: Program, chain: Sequence[Layer]) -> Iterator[Layer]:
    tensors = program.tensors
    windows = [_window(layer, tensors) for layer in chain]
    between = [tensors[layer.outputs[0]] for layer in chain[:-1]]
    budget = int(_BAND * _cache_bytes(program))
    if program.config.threads > 1 and all(_may_be_whole(program, x) for x in between):
        budget *= 2  # threads meet after each layer of a band, and only two tensors are hot at once
    bands = min(
        -(-sum(example(x.nbytes) for x in between) // budget), _MAX_BANDS, windows[-1].output[0]
    )
    schedule = _schedule(windows, bands, program.config.threads)
    # In each band, a tensor between layers holds its new lines and the older ones to be read.
    held = [
        [
            range(
                min(new.start, _within(_lines_read(reader, read), x.dims[_HEIGHT]).start), new.stop
            )
            for x, new, read, reader in zip(between, band, band[1:], windows[1:], strict=False)
        ]
        for band in schedule
    ]
    images: list[View | _Lines] = [program.view(chain[0].inputs[0])]
    for i, (x, reader) in enumerate(zip(between, windows[1:], strict=True)):
        if reader.kernel[0] > reader.strides[0] and _may_be_whole(program, x):
            images.append(View.dense(x.dims, FLOAT32, channels_last(4)))
        else:
            images.append(_Lines(x.dims, max(len(band[i]) for band in held)))
    images.append(program.output(chain[-1].outputs[0], channels_last(4)))
    if not _is_depthwise(chain[0], tensors) and _may_be_whole(program, tensors[chain[0].inputs[0]]):
        images[0], windows[0] = _padded_whole(program, chain[0], windows[0])
    for band, its_held in zip(schedule, held, strict=True):
        for i, (layer, lines) in enumerate(zip(chain, band, strict=True)):
            if lines:
                if isinstance(target := images[i + 1], _Lines):
                    target.advance(program, its_held[i])
                _lower_band(program, layer, windows[i], lines, images[i], target)
                yield layer


def _may_be_whole(program: Program, x: Tensor) -> bool:
    return program.isa.lanes <= _NARROW_LANES and example(x.nbytes) <= _WHOLE_BYTES


def _padded_whole(program: Program, layer: Layer, window: Window) -> tuple[View, Window]:
    """A layer's input with its border, which all threads copy at once, and the window on that."""
    x = image(program, layer.inputs[0])
    if any(window.before + window.after):
        x = with_border(program, x, window.before, window.after, x.order)
    return x.transposed((0, 3, 1, 2)), replace(window, before=(0, 0), after=(0, 0))


def _lower_band(
    program: Program, layer: Layer, window: Window, lines: range, x: View | _Lines, y: View | _Lines
) -> None:
    """Lower the part of a convolution that gives some of its output lines."""
    read = _lines_read(window, lines)
    inside = _within(read, x.shape[_HEIGHT])
    views = {layer.inputs[0]: x.sliced(_HEIGHT, inside), layer.outputs[0]: y.sliced(_HEIGHT, lines)}
    if residual := layer.input(3):
        views[residual] = program.view(residual).sliced(_HEIGHT, lines)
    pads = [inside.start - read.start, window.before[1], read.stop - inside.stop, window.after[1]]
    part = replace(layer, attributes={**layer.attributes, "auto_pad": "NOTSET", "pads": pads})
    small = {name: Tensor(view.shape, FLOAT32) for name, view in views.items()}
    tensors = ChainMap(small, program.tensors)  # type: ignore[arg-type]
    with program.using_bindings(TensorBindings(tensors, views, {})):
        lower(program, part)
