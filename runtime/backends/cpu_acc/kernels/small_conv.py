"""An unrolled convolution for few terms and channels, where the product's loops cost most."""

from ..jit import FLOAT32, Code, Int, Words, flushing_kernel, fma
from .epilogue import Epilogue


@flushing_kernel
def small_convolution(
    k: Code,
    x: Int,
    lines: Words,
    taps: Words,
    tap_count: Int,
    width: Int,
    step: Int,
    weights: Int,
    bias: Int,
    out: Int,
    out_step: Int,
    epilogue: Words,
    *,
    depth: int,
    vectors: int,
    pixels: int,
) -> None:
    """Convolve `pixels` outputs at a time, with all their sums in registers.

    A task is a line of at least `pixels` outputs, with two offsets: into x and into `out`.

    The weights are one panel, of which `vectors` are in use. Only a clip is applied.
    """
    lanes, row_bytes, ending = k.isa.lanes, 4 * k.isa.panel, Epilogue(epilogue)
    places = range(0, 4 * lanes * vectors, 4 * lanes)
    for task in k.tasks():
        line, target = x + lines[task * 2], out + lines[task * 2 + 1]
        for start in k.range(0, width, pixels):
            first = start.at_most(width - pixels)
            starts = [k.load(bias, FLOAT32, lanes, offset=place) for place in places]
            sums = [[k.variable(value) for value in starts] for _ in range(pixels)]
            for tap in k.range(0, tap_count):
                source, panel = line + taps[tap] + first * step, weights + tap * depth * row_bytes
                for term in range(depth):
                    right = [
                        k.load(panel + term * row_bytes, FLOAT32, lanes, offset=place)
                        for place in places
                    ]
                    for i, totals in enumerate(sums):
                        left = k.load(source + step * i, offset=4 * term).splat(lanes)
                        for total, vector in zip(totals, right, strict=True):
                            total.value = fma(left, vector, total.value)
            for i, totals in enumerate(sums):
                for place, total in zip(places, totals, strict=True):
                    k.store(target + (first + i) * out_step, ending.clip(total.value), offset=place)
