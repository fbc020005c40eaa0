"""An unrolled convolution for few terms and channels, where the product's loops cost most."""

from ..jit import FLOAT32, Code, Int, Words, flushing_kernel, fma
from .epilogue import Epilogue


@flushing_kernel
def small_convolution(
    k: Code,
    x: Int,
    lines: Words,
    terms: Words,
    term_count: Int,
    width: Int,
    columns: Int,
    weights: Int,
    bias: Int,
    out: Int,
    out_step: Int,
    epilogue: Words,
    *,
    unroll: int,
    step: int,
    vectors: int,
    pixels: int,
) -> None:
    """Convolve `pixels` outputs at a time, with all their sums in registers.

    A task is a line of at least `pixels` outputs, with two offsets: into x and into `out`.
    `terms` has the offset of each input that an output reads, and outputs are `step` apart in x.

    The weights are panels, of which `vectors` are in use. Only a clip is applied.
    """
    lanes, row_bytes, ending = k.isa.lanes, 4 * k.isa.panel, Epilogue(epilogue)
    places = range(0, 4 * lanes * vectors, 4 * lanes)
    for task in k.tasks():
        line, target = x + lines[task * 2], out + lines[task * 2 + 1]
        for start in k.range(0, width, pixels):
            first = start.at_most(width - pixels)
            for column in k.range(0, 4 * columns, row_bytes):
                starts = [k.load(bias + column, FLOAT32, lanes, offset=place) for place in places]
                sums = [[k.variable(value) for value in starts] for _ in range(pixels)]
                corner = target + first * out_step + column
                coming = target + (first + 2 * pixels) * out_step + column * pixels
                for place in range(0, pixels * 4 * lanes * vectors, 64):
                    k.prefetch(coming, place, to_write=True)
                for done in k.range(0, term_count, unroll):
                    panel = weights + column * term_count + done * row_bytes
                    for term in range(unroll):
                        source = line + first * step + terms[done + term]
                        right = [
                            k.load(panel + term * row_bytes, FLOAT32, lanes, offset=place)
                            for place in places
                        ]
                        for i, totals in enumerate(sums):
                            left = k.load(source, offset=step * i).splat(lanes)
                            for total, vector in zip(totals, right, strict=True):
                                total.value = fma(left, vector, total.value)
                for i, totals in enumerate(sums):
                    for place, total in zip(places, totals, strict=True):
                        k.store(corner + i * out_step, ending.clip(total.value), offset=place)
