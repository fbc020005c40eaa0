"""Routines that fill the tables which kernels read. Each takes the table, and words of sizes."""

import numpy as np

from ....graph.quantised import RESIZE_BITS
from ....graph.resampling import COORDINATES, ROUNDINGS
from ..jit import FLOAT32, INT64, Code, Value, Words, routine, where
from .quantised.widening import PADDING_ROW

_FLOAT64 = np.dtype("float64")
AXIS_WORDS = 7
"""A window along an axis: outputs, stride, dilation, taps, inputs, and the pads on each side."""


@routine
def offsets(k: Code, table: Words, words: Words) -> None:
    """`words` are [columns, count of loops], then the loops from the innermost outwards.

    A loop is a size and a stride for each column. It repeats what the loops before it have filled.
    """
    columns = words[0]
    for column in k.range(0, columns):
        table[column] = k.constant(0)
    filled = k.variable(columns)
    for level in k.range(0, words[1]):
        loop, count = words.after(2 + level * (1 + columns)), filled.value
        filled.value = count * loop[0]
        for column in k.range(0, columns):
            stride = loop[1 + column]
            for index in k.range(count + column, filled.value, columns):
                table[index] = table[index - count] + stride


@routine
def padded_offsets(k: Code, table: Words, words: Words) -> None:
    """The offset of each row of a padded array, or PADDING_ROW.

    `words` are [rows, axes], then from the innermost axis: size, stride, pad before, padded size.
    """
    for row in k.range(0, words[0]):
        rest, offset, outside = k.variable(row), k.variable(0), k.variable(0)
        for axis in k.range(0, words[1]):
            size, stride, before, padded = (words[2 + 4 * axis + i] for i in range(4))
            index = rest.value % padded - before
            rest.value //= padded
            offset.value += index * stride
            outside.value |= ((index < 0) | (index >= size)).to(INT64)
        table[row] = where(outside.value.differs(0), k.constant(PADDING_ROW), offset.value)


def _taps(axis: Words, output: Value, with_pads: bool = False) -> tuple[Value, Value, Value]:
    """The part of an output's window that lies on the input: first input, first tap, and count."""
    _, stride, step, taps, size, before, after = (axis[i] for i in range(AXIS_WORDS))
    start = output * stride - before
    distances = (-before - start, size + after - start) if with_pads else (-start, size - start)
    first, end = (((x.at_least(0) + step - 1) // step).at_most(taps) for x in distances)
    return start + first * step, first, end - first


@routine
def window_taps(k: Code, table: Words, axis: Words) -> None:
    """For each output along an axis: its first input, its first tap, and its count of taps."""
    for output in k.range(0, axis[0]):
        for column, value in enumerate(_taps(axis, output)):
            table[3 * output + column] = value


@routine
def pool_taps(k: Code, table: Words, axis: Words, *, with_pads: bool) -> None:
    """For each output along an axis: its first input, its count of inputs, and its divisor."""
    for output in k.range(0, axis[0]):
        first, _, count = _taps(axis, output)
        for column, value in enumerate((first, count, _taps(axis, output, with_pads)[2])):
            table[3 * output + column] = value


@routine
def window_counts(k: Code, table: Words, words: Words) -> None:
    """How many inputs lie in each window, but at least one.

    `words` are [windows, axes], then the axes from the innermost.
    """
    for window in k.range(0, words[0]):
        rest, count = k.variable(window), k.variable(1)
        for index in k.range(0, words[1]):
            axis = words.after(2 + index * AXIS_WORDS)
            count.value *= _taps(axis, rest.value % axis[0])[2]
            rest.value //= axis[0]
        table[window] = count.value.at_least(1)


@routine
def pad_picks(k: Code, table: Words, words: Words, *, reflects: bool) -> None:
    """The input of each output of a Pad that goes round. `words`: outputs, inputs, pad before."""
    period = (2 * words[1] - 2).at_least(1) if reflects else words[1]
    for output in k.range(0, words[0]):
        index = ((output - words[2]) % period + period) % period
        table[output] = index.at_most(period - index) if reflects else index


def _place(words: Words, output: Value, coordinates: str) -> Value:
    """Where an output of a Resize lies along the input, as `ResizedAxis.places` has it.

    `words` are the outputs, the inputs, and the bits of the scale, or 0 for the ratio of the two.
    """
    new, old = words[0], words[1]
    ratio = (new.to(_FLOAT64) / old.to(_FLOAT64)).to(FLOAT32)
    scale = where(words[2].equals(0), ratio, words.real(2))
    operands = (x.to(FLOAT32) for x in (output, scale, old, new, new > 1))
    return COORDINATES[coordinates](*operands).to(_FLOAT64)  # type: ignore[no-any-return]


def _index(place: Value, size: Value) -> Value:
    """A whole float as an index, held within the axis."""
    return place.clip(0, 2**62).to(INT64).clip(0, size - 1)


@routine
def nearest_picks(k: Code, table: Words, words: Words, *, coordinates: str, rounding: str) -> None:
    """The input that each output of a Resize copies."""
    function, shift = ROUNDINGS[rounding]
    for output in k.range(0, words[0]):
        place = _place(words, output, coordinates) + shift
        table[output] = _index(place.intrinsic(function), words[1])


@routine
def resize_taps(
    k: Code, table: Words, words: Words, *, coordinates: str, taps: int, excludes_outside: bool
) -> None:
    """The inputs that each output of a Resize mixes; after all of them, their float32 weights.

    A fourth word has the bits of the cubic kernel's coefficient.
    """
    a, weights = words.real(3).to(_FLOAT64), table.after(words[0] * taps).address
    for output in k.range(0, words[0]):
        place, shares = _place(words, output, coordinates), []
        for tap in range(taps):
            pick = place.intrinsic("floor") + (tap + 1 - taps // 2)
            table[output * taps + tap], d = _index(pick, words[1]), abs(pick - place)
            if taps == 2:
                share = 1 - d
            elif tap in (1, 2):
                share = ((a + 2) * d - (a + 3)) * d * d + 1
            else:
                share = a * (((d - 5) * d + 8) * d - 4)
            is_inside = (pick >= 0) & (pick < words[1].to(_FLOAT64))
            shares.append(where(is_inside, share, 0) if excludes_outside else share)
        total = sum(shares[1:], shares[0])
        for tap, share in enumerate(shares):
            share = share / where(total.equals(0), 1, total) if excludes_outside else share
            k.store(weights, share.to(FLOAT32), offset=4 * (output * taps + tap))


@routine
def fixed_point_taps(k: Code, table: Words, words: Words, *, mode: str) -> None:
    """For each item and output of a QuantisedResize: two offsets, and the second's weight.

    `words` are the outputs, the inputs and their stride, and the items and theirs.
    """
    new, old, stride = words[0], words[1], words[2]
    less = (new > 1).to(INT64) * (mode == "align_corners")
    step = (old - less).to(FLOAT32) / (new - less).to(FLOAT32)
    for row in k.range(0, words[3] * new):
        place = (row % new).to(FLOAT32) * step
        place = place + (0.5 * step - 0.5) if mode == "half_pixel" else place
        place = place.to(_FLOAT64).clip(0, (old - 1).to(_FLOAT64))
        lower, start = place.intrinsic("floor"), row // new * words[4]
        for column in range(2):
            table[3 * row + column] = start + _index(lower + column, old) * stride
        table[3 * row + 2] = ((place - lower) * (1 << RESIZE_BITS)).intrinsic("rint").to(INT64)
