"""The geometry that convolutions and pools share, with every default and automatic pad resolved."""

import math
from dataclasses import dataclass
from typing import Self

from .layer import Layer
from .sizes import larger
from .tensor import Shape

_MAX_PADDED_POSITIONS = 1 << 20
"""Padding may always grow a plane to this many positions, however small the plane is."""


@dataclass(frozen=True, slots=True)
class Window:
    """The sliding window of a convolution or pool.

    Along each spatial axis, output `o` and tap `k` read input `o*stride + k*dilation - before`. For
    a transposed convolution, swap "input" and "output".
    """

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    """The end padding as the model gives it. With `ceil_mode` the last window may pass it."""
    output: Shape

    @classmethod
    def of(cls, layer: Layer, spatial: Shape, kernel: Shape | None = None) -> Self:
        """The window of a convolution (give its weights' `kernel`) or pool over `spatial` sizes.

        Raises ValueError for attributes that make no sense.
        """
        kernel, strides, dilations, before, after = _attributes(layer, len(spatial), kernel)
        mode, output = _mode(layer), []
        for axis, (size, stride) in enumerate(zip(spatial, strides, strict=True)):
            span = (kernel[axis] - 1) * dilations[axis] + 1
            if mode.startswith("SAME"):
                total = larger(0, (-(-size // stride) - 1) * stride + span - size)
                before[axis], after[axis] = _halves(total, mode)
            room = size + before[axis] + after[axis] - span
            count = room // stride + 1
            if layer.attributes.get("ceil_mode") and room % stride and not mode.startswith("SAME"):
                count += count * stride < size + before[axis]
            if count < 0 or (count == 0 and size):
                raise ValueError(f"a window of {span} does not fit into a size of {size}")
            output.append(count)
        padded = math.prod(map(sum, zip(spatial, before, after, strict=True)))
        if padded > larger(_MAX_PADDED_POSITIONS, 64 * math.prod(spatial)):
            raise ValueError(f"pads {before + after} are out of all proportion to {spatial}")
        return cls(kernel, strides, dilations, tuple(before), tuple(after), tuple(output))

    @classmethod
    def of_transposed(cls, layer: Layer, spatial: Shape, kernel: Shape) -> Self:
        """The window of a ConvTranspose. A negative pad stands for output that only gets bias."""
        kernel, strides, dilations, before, after = _attributes(layer, len(spatial), kernel)
        get, output = layer.attributes.get, []
        mode, wanted = _mode(layer), get("output_shape")
        extra = get("output_padding", [0] * len(spatial))
        for axis, (size, stride, more) in enumerate(zip(spatial, strides, extra, strict=True)):
            full = stride * (size - 1) + more + (kernel[axis] - 1) * dilations[axis] + 1
            if wanted or mode.startswith("SAME"):
                total = full - (wanted[axis - len(spatial)] if wanted else min(full, size * stride))
                before[axis], after[axis] = _halves(total, mode) if total > 0 else (0, total)
            output.append(full - before[axis] - after[axis])
        if any(size < 1 for size in output):
            raise ValueError(f"the output would have sizes {output}")
        return cls(kernel, strides, dilations, tuple(before), tuple(after), tuple(output))


def _mode(layer: Layer) -> str:
    mode: str = layer.attributes.get("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID"):
        raise ValueError(f"there is no auto_pad {mode!r}")
    return mode


def _halves(total: int, mode: str) -> tuple[int, int]:
    """Split a total padding into (before, after), as `auto_pad` says."""
    small, large = total // 2, total - total // 2
    return (small, large) if mode == "SAME_UPPER" else (large, small)


def _attributes(
    layer: Layer, rank: int, kernel: Shape | None
) -> tuple[Shape, Shape, Shape, list[int], list[int]]:
    """The checked kernel, strides, dilations, pads before and pads after."""
    get = layer.attributes.get
    stated = tuple(get("kernel_shape") or ())
    if kernel is not None and stated not in ((), kernel):
        raise ValueError(f"kernel_shape is {stated}, but the weights have {kernel}")
    kernel = kernel or stated
    strides, dilations = (tuple(get(name) or [1] * rank) for name in ("strides", "dilations"))
    pads = list((_mode(layer) == "NOTSET" and get("pads")) or [0] * 2 * rank)
    if not rank or not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank:
        raise ValueError(f"the kernel, strides, dilations and pads do not suit {rank} spatial axes")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("kernel sizes, strides and dilations must be positive, pads not negative")
    return kernel, strides, dilations, pads[:rank], pads[rank:]
