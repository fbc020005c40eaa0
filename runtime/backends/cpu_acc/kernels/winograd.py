"""3x3 convolution by Winograd's F(4x4, 3x3) and F(2x2, 3x3), after Lavin and Gray.

Each tile of the image is transformed, multiplied by transformed weights at each of its positions,
and transformed back. In between, a tile is one plane of channels for each position.

The transforms would spread a NaN or an infinity over its whole tile. So a pixel with a NaN is taken
as zeros, and the outputs that read it are set to NaN afterwards. A tile that still does not come
out finite is done again by plain sums.
"""

import math
from collections.abc import Callable, Sequence

from ..jit import BOOL, FLOAT32, Code, Int, Value, Words, flushing_kernel, fma, where
from .epilogue import Epilogue

POINTS = 0.625, 1.5
"""F(4x4, 3x3) interpolates at 0, infinity and plus and minus these. With the usual 1 and 2 its
rounding error would be several times as large."""

_Transform = Callable[[Sequence[Value]], list[Value]]


def _input_transform(d: Sequence[Value]) -> list[Value]:
    """Winograd's input transform of one row or column of 4 or 6 values."""
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    near, far = POINTS
    first, last = (
        fma(d[i], (near * far) ** 2, fma(d[i + 2], -(near**2) - far**2, d[i + 4])) for i in (0, 1)
    )
    middle: list[Value] = []
    for point, other in ((near, far), (far, near)):
        even, odd = (fma(d[i], -(other**2), d[i + 2]) for i in (2, 1))
        middle += fma(odd, point, even), fma(odd, -point, even)
    return [first, *middle, last]


def _output_transform(m: Sequence[Value]) -> list[Value]:
    """Winograd's output transform of one row or column of 4 or 6 values."""
    plus, minus = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + plus, minus + m[3]]
    (near, far), more, less = POINTS, m[3] + m[4], m[3] - m[4]
    return [
        m[0] + plus + more,
        fma(less, far, minus * near),
        fma(more, far**2, plus * near**2),
        fma(less, far**3, fma(minus, near**3, m[5])),
    ]


def _transform_2d(
    k: Code, transform: _Transform, size: int, read: Callable[[int, int], Value]
) -> Callable[[int], list[Value]]:
    """Transform a tile's rows onto the stack, and return a function that transforms column j."""
    lanes = k.isa.lanes
    rows = k.stack(size * size * 4 * lanes)
    for i in range(size):
        for j, value in enumerate(transform([read(i, j) for j in range(size)])):
            k.store(rows, value, offset=(j * size + i) * 4 * lanes)
    return lambda j: transform(
        [k.load(rows, FLOAT32, lanes, offset=(j * size + i) * 4 * lanes) for i in range(size)]
    )


def _pixels(k: Code, image: Words, grid: Words, tile: Value, size: int, outside: Value) -> Words:
    """The addresses of a tile's `size` by `size` pixels; `outside` for those beyond the image.

    An image is [address, height, width, three strides, top and left padding], and the grid is
    [tiles down, tiles across, pixels from one tile to the next].
    """
    table = Words(k, k.stack(8 * size * size))
    line, steps = tile // grid[1], k.vector(range(size))
    x = steps + (tile % grid[1] * grid[2] - image[7])
    start = image[0] + line // grid[0] * image[3] + x * image[5]
    top, within = line % grid[0] * grid[2] - image[6], (x >= 0) & (x < image[2])
    for i in k.range(0, size):
        y = top + i
        inside = within & (y >= 0) & (y < image[1]) & image[0].differs(0)
        table[i * size] = where(inside, start + y * image[4], outside)
    return table


def _planes(k: Code, planes: Words, tile: Value, size: int) -> tuple[Value, Value]:
    """The address of a tile's first plane, and the bytes of a plane.

    `planes` is [memory that threads share, or else 0; offset in the scratch; bytes of a plane].
    """
    shared, tile_bytes = planes[0], planes[2] * size**2
    own = k.scratch + planes[1] - k.first * tile_bytes
    return where(shared.equals(0), own, shared) + tile * tile_bytes, planes[2]


def _prefetch_next_tile(
    k: Code, planes: Words, tile: Value, start: Value, c: Value, size: int, to_write: bool
) -> None:
    """Fetch one vector's share of the next tile's planes, if other threads have had them."""
    with k.when(planes[0].differs(0) & (tile + 1 < k.end)):
        share = start + (planes[2] + c) * size**2
        for line in range(0, 4 * k.isa.lanes * size**2, 64):
            k.prefetch(share, line, to_write)


@flushing_kernel
def winograd_input(
    k: Code,
    image: Words,
    grid: Words,
    channels: Int,
    zeros: Int,
    planes: Words,
    nan_pixels: Words,
    *,
    size: int,
) -> None:
    """Transform input tiles into planes. A task is a tile of `size` by `size` inputs.

    Each tile's word of `nan_pixels` gets a bit for each of its pixels that has a NaN.
    """
    lanes = k.isa.lanes
    for tile in k.tasks():
        pixels = _pixels(k, image, grid, tile, size, zeros)
        target, plane_bytes = _planes(k, planes, tile, size)
        dropped, is_due = k.variable(0), k.variable(k.constant(1, BOOL))
        for _ in k.repeat(lambda: is_due.value):  # noqa: B023 - called within the iteration
            poison = k.variable(k.constant(0, FLOAT32, lanes))
            for c in k.overlapping_offsets(channels, lanes):

                def read(i: int, j: int, pixels: Words = pixels, c: Value = c) -> Value:
                    return k.load(pixels[i * size + j], FLOAT32, lanes, offset=c)

                _prefetch_next_tile(k, planes, tile, target, c, size, to_write=True)
                column = _transform_2d(k, _input_transform, size, read)
                for j in range(size):
                    for i, value in enumerate(column(j)):
                        if {i, j} <= {0, size - 1}:  # between them, the corners meet every pixel
                            poison.value += value
                        k.store(target + c, value, offset=(i * size + j) * plane_bytes)
            before = dropped.value
            with k.when(_has_nan(k, poison.value)):
                dropped.value |= _drop_nan_pixels(k, pixels, size * size, channels, zeros)
            is_due.value = dropped.value.differs(before)
        nan_pixels[tile] = dropped.value


def _has_nan(k: Code, vector: Value) -> Value:
    return (
        k.reduce_lanes(where(vector.equals(vector), vector.like(0), 1), Value.__add__).lane(0) > 0
    )


def _drop_nan_pixels(k: Code, pixels: Words, count: int, channels: Value, zeros: Value) -> Value:
    """Point each pixel that has a NaN at `zeros`, and return a word with a bit for each."""
    dropped = k.variable(0)
    for index in k.range(0, count):
        total = k.variable(k.constant(0, FLOAT32, k.isa.lanes))
        for c in k.overlapping_offsets(channels, k.isa.lanes):
            total.value += abs(k.load(pixels[index], FLOAT32, k.isa.lanes, offset=c))
        with k.when(_has_nan(k, total.value)):
            pixels[index] = zeros
            dropped.value |= k.constant(1) << index
    return dropped.value


def _restore_nans(k: Code, outputs: Words, side: int, channels: Value, dropped: Value) -> None:
    """Fill with NaN each output pixel whose window has one of the `dropped` input pixels."""
    size, nans = side + 2, k.constant(math.nan, FLOAT32, k.isa.lanes)
    window = sum(0b111 << (line * size) for line in range(3))
    for index in k.range(0, side * side):
        with k.when(((dropped >> (index // side * size + index % side)) & window).differs(0)):
            for c in k.overlapping_offsets(channels, k.isa.lanes):
                k.store(outputs[index], nans, offset=c)


@flushing_kernel
def winograd_output(
    k: Code,
    image: Words,
    residual: Words,
    grid: Words,
    channels: Int,
    zeros: Int,
    planes: Words,
    nan_pixels: Words,
    bias: Int,
    epilogue: Words,
    direct: Words,
    *,
    size: int,
) -> None:
    """Transform planes back into output tiles, and apply bias, residual and activation.

    A task is a tile. Pixels beyond the image go to the start of the scratch.

    `direct` has what `_convolve_row` reads, followed by the input's image.
    """
    lanes, side, ending = k.isa.lanes, size - 2, Epilogue(epilogue)
    for tile in k.tasks():
        pixels = _pixels(k, image, grid, tile, side, k.scratch)
        addends = _pixels(k, residual, grid, tile, side, zeros)
        source, plane_bytes = _planes(k, planes, tile, size)
        poison = k.variable(k.constant(0, FLOAT32, lanes))
        for c in k.overlapping_offsets(channels, lanes):

            def read(i: int, j: int, at: Value = source + c, step: Value = plane_bytes) -> Value:
                return k.load(at, FLOAT32, lanes, offset=(i * size + j) * step)

            _prefetch_next_tile(k, planes, tile, source, c, size, to_write=False)
            for index in range(side * side):
                k.prefetch(pixels[index], c + 64, to_write=True)
            column = _transform_2d(k, _output_transform, size, read)
            shift = k.load(bias, FLOAT32, lanes, offset=c)
            for j in range(side):
                for i, value in enumerate(column(j)):
                    if {i, j} <= {0, side - 1}:  # between them, the corners meet every position
                        poison.value = fma(value, 0, poison.value)
                    addend = k.load(addends[i * side + j], FLOAT32, lanes, offset=c)
                    k.store(pixels[i * side + j], ending.clip(value + shift + addend), offset=c)
        with k.when(k.reduce_lanes(poison.value, Value.__add__).lane(0).differs(0)):
            inputs = _pixels(k, direct.after(8), grid, tile, size, zeros)
            for y in k.range(0, side):
                sums = _convolve_row(k, direct, inputs.after(y * size), side, channels, zeros)
                for x in k.range(0, side):
                    for n in k.range(0, channels):
                        value = k.load(sums + (n * side + x) * 4) + k.load(bias + n * 4)
                        value += k.load(addends[y * side + x] + n * 4)
                        k.store(pixels[y * side + x] + n * 4, ending.clip(value))
        with k.when(nan_pixels[tile].differs(0)):
            _restore_nans(k, pixels, side, channels, nan_pixels[tile])
        ending.finish(0, pixels, side * side, channels)


def _convolve_row(
    k: Code, direct: Words, inputs: Words, side: int, channels: Value, zeros: Value
) -> Value:
    """One row of a tile by plain sums, as [channels][side] at the address that is given back.

    Here the pixels are the panel, which lets the filters be read as the model has them.
    """
    multiply, filters, filter_rows, depth, panel_at, sums_at, sum_rows, plain = (
        direct[slot] for slot in range(8)
    )
    panel, sums = k.scratch + panel_at, k.scratch + sums_at
    for term in k.range(0, depth):
        pixels = inputs.after(term % 9 // 3 * (side + 2) + term % 3)
        row = k.gather([pixels[j % side] + term // 9 * 4 for j in range(k.isa.lanes)])
        k.store(panel, row, offset=term * 4 * k.isa.panel)
    k.call(
        multiply,
        *(channels, filters, filter_rows, zeros, 1, depth, panel, panel, side),
        *(zeros, sums, sum_rows, 0, 0, plain, 0, 0),
    )
    return sums


@flushing_kernel
def winograd_blocks(
    k: Code,
    forward: Words,
    backward: Words,
    multiply: Int,
    pairing: Words,
    tiles: Int,
    blocks: Int,
    positions: Int,
    depth: Int,
    columns: Int,
    weights: Int,
    a: Words,
    out: Words,
    zeros: Int,
    epilogue: Words,
) -> None:
    """Transform, multiply and transform back a block of tiles, within one core's cache.

    `a` and `out` are [offset in the scratch, bytes of a plane, table of the tiles' offsets].
    `pairing` is 0 for the plain `multiply`. For the paired one it is [scales, their bytes for a
    position, table of a row's vectors, offset in the scratch].
    """
    width = k.isa.panel
    panels, panel_bytes = (columns + width - 1) // width, depth * (4 * width)
    for block in k.tasks():
        first, end = tiles * block // blocks, tiles * (block + 1) // blocks
        k.call(forward[0], forward.after(1), first, end, k.scratch)
        for position in k.range(0, where(first < end, positions, 0)):
            source, target = (k.scratch + side[0] + position * side[1] for side in (a, out))
            matrix = weights + position * panels * panel_bytes
            with k.when(pairing.address.differs(0)):
                k.call(
                    multiply,
                    *(end - first, source, a[2], pairing[2], depth, matrix, panel_bytes),
                    *(pairing[0] + position * pairing[1], 0, panels, zeros, target, out[2]),
                    *(0, out[2], epilogue, k.scratch + pairing[3]),
                    *(matrix + panels * panel_bytes, source, 0),
                )
            for index in k.range(0, where(pairing.address.equals(0), panels, 0)):
                panel, column = matrix + index * panel_bytes, index * width
                k.call(
                    multiply,
                    *(end - first, source, a[2], zeros, 1, depth, panel, panel + panel_bytes),
                    (columns - column).at_most(width),
                    *(zeros, target + 4 * column, out[2], 0, 0, epilogue, 0, panel_bytes),
                )
        k.call(backward[0], backward.after(1), first, end, k.scratch)
