"""Makes the padded int16 image that products and pools read."""

import math
import operator
from collections.abc import Sequence

from .....graph import Window
from .....graph.sizes import is_below, larger, same
from ...kernels.quantised.vector_ops import INT16, lanes_for
from ...kernels.quantised.widening import widen
from ...kernels.tables import padded_offsets
from ...program import Program
from ...view import View, channels_last
from ..strided import with_dense_rows

_LONG_RUN = 1024


def widened(p: Program, x: View, zero_points: View, pads: Sequence[tuple[int, int]] = ()) -> View:
    """Copy `x` to int16 in C order, padded and less its zero point.

    There may be a zero point for each index of the first axis. A panel's worth of memory past the
    end of the copy may be read too.
    """
    pads = pads or [(0, 0)] * x.rank
    x = with_dense_rows(p, x)
    y = View.dense(tuple(n + sum(pad) for n, pad in zip(x.shape, pads, strict=True)), INT16)
    y.buffer.size += 2 * p.isa.panel
    outer = x.rank - 1
    while (
        outer > (zero_points.size > 1)
        and _is_unpadded(pads[outer : outer + 1])
        and x.is_dense(range(outer - 1, x.rank))
        and is_below(math.prod(x.shape[outer:]), _LONG_RUN)
    ):
        outer -= 1
    count, rows = math.prod(x.shape[outer:]), math.prod(y.shape[:outer])
    source_rows = x.shape[:outer], x.strides[:outer]
    if _is_unpadded(pads[:outer]):
        sources = p.offsets(*source_rows)
    else:
        axes = zip(*source_rows, (pad[0] for pad in pads), y.shape, strict=False)
        words = [word for axis in list(axes)[::-1] for word in axis]
        sources = p.filled_table(padded_offsets, (rows,), rows, outer, *words)
    p.call(
        widen,
        rows,
        y.size / 12,
        x=x,
        sources=sources,
        y=y,
        before=pads[outer][0] * math.prod(x.shape[outer + 1 :]),
        count=count,
        total=math.prod(y.shape[outer:]),
        zero_points=zero_points,
        rows_per_zero_point=rows // zero_points.size,
        dtype=x.dtype,
        lanes=lanes_for(p.isa, count),
    )
    return y


def _is_unpadded(pads: Sequence[tuple[int, int]]) -> bool:
    return all(same(width, 0) for pair in pads for width in pair)


def windowed(p: Program, x: View, zero_points: View, window: Window) -> tuple[View, View]:
    """Widen an image for a window, channels last. Returns views of the starts and the taps."""
    geometry = zip(window.output, window.strides, window.kernel, window.dilations, strict=True)
    reaches = [
        (count - 1) * stride + (size - 1) * step + 1 for count, stride, size, step in geometry
    ]
    spare = zip(reaches, window.before, x.shape[2:], strict=True)
    after = [larger(reach - before - size, 0) for reach, before, size in spare]
    pads = [(0, 0), *zip(window.before, after, strict=True), (0, 0)]
    image = widened(p, x.transposed(channels_last(x.rank)), zero_points, pads)
    item, *steps, _ = image.strides
    starts = map(operator.mul, steps, window.strides)
    return (
        image.strided((x.shape[0], *window.output), (item, *starts)),
        image.strided(window.kernel, map(operator.mul, steps, window.dilations)),
    )
