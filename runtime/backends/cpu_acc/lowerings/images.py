"""Images as the convolution kernels want them: [batch, spatial axes..., channels]."""

from ....graph import Shape, Window
from ....graph.sizes import same
from ..kernels.padding import pad_lines
from ..program import Program
from ..view import Order, View, channels_last
from .strided import pad_into

_AXES_ABOVE_LINES: dict[tuple[int, ...], list[int]] = {(0, 1, 2, 3): [0], (0, 3, 1, 2): [0, 3]}
"""For the two usual orders of an image, the axes that lie outside its height."""


def image(program: Program, name: str) -> View:
    """A view of a tensor with its channel axis moved to the end. Nothing is copied."""
    view = program.view(name)
    return view.transposed(channels_last(view.rank))


def output_image(program: Program, name: str) -> View:
    """Memory for an output with its channels innermost, viewed as `image` views it."""
    order = channels_last(len(program.tensors[name].dims))
    return program.output(name, order).transposed(order)


def padded(
    program: Program, x: View, before: Shape, after: Shape, fill: View | None = None
) -> View:
    """An image with a border, and with no gaps between its channels. It is copied if need be."""
    if all(same(width, 0) for width in (*before, *after)) and x.is_dense([x.rank - 1]):
        return x
    return with_border(program, x, before, after, range(x.rank), fill)


def with_border(
    program: Program, x: View, before: Shape, after: Shape, order: Order, fill: View | None = None
) -> View:
    """A padded copy of an image, with its axes in `order`. A `fill` has one byte an image."""
    sizes = map(sum, zip(before, x.shape[1:-1], after, strict=True))
    target = View.dense((x.shape[0], *sizes, x.shape[-1]), x.dtype, order)
    outer = _AXES_ABOVE_LINES.get(tuple(order))
    if outer is None or not x.is_dense(order[len(outer) + 1 :]):
        pad_into(program, x, (0, *before, 0), target, fill)
        return target
    fill = (fill or program.scalar(0, x.dtype)).broadcast(x.shape)
    images = [view.transposed(outer) for view in (x, target, fill)]
    program.call(
        pad_lines,
        images[0].size * target.shape[1],
        target.size * x.dtype.itemsize / 8,
        source=x,
        target=target,
        fill=fill,
        images=program.offsets(images[0].shape, *(view.strides for view in images)),
        height=target.shape[1],
        line_bytes=target.strides[1],
        top=before[0],
        left=before[1] * target.strides[2],
        source_height=x.shape[1],
        source_stride=x.strides[1],
        run=x.shape[2] * target.strides[2],
    )
    return target


def as_2d(x: View) -> View:
    """A one-dimensional image as one of a single row."""
    if x.rank == 4:
        return x
    return x.strided((x.shape[0], 1, *x.shape[1:]), (x.strides[0], 0, *x.strides[1:]))


def window_2d(window: Window) -> Window:
    """A one-dimensional window as one of a single row, to go with `as_2d`."""
    if len(window.kernel) == 2:
        return window
    ones = window.kernel, window.strides, window.dilations, window.output
    kernel, strides, dilations, output = ((1, *part) for part in ones)
    return Window(kernel, strides, dilations, (0, *window.before), (0, *window.after), output)


def along_axis(window: Window, axis: int, size: int) -> tuple[int, ...]:
    """A window along one axis of `size` inputs, as the words that `kernels.tables` reads."""
    steps = window.strides[axis], window.dilations[axis], window.kernel[axis]
    return window.output[axis], *steps, size, window.before[axis], window.after[axis]
