"""Copies images into a border in one pass, so that each line is written by one thread alone."""

import numpy as np

from ..jit import Code, Int, Words, kernel


@kernel
def pad_lines(
    k: Code,
    source: Int,
    target: Int,
    fill: Int,
    images: Words,
    height: Int,
    line_bytes: Int,
    top: Int,
    left: Int,
    source_height: Int,
    source_stride: Int,
    run: Int,
) -> None:
    """A task is a line of the target, of which `run` bytes from `left` on may be the source's.

    Each image has offsets into the source, the target, and the bytes to fill with.
    """
    for index, lines in k.grouped_tasks(height):
        image = images.after(index * 3)
        byte = k.load(fill, np.dtype("uint8"), offset=image[2])
        for y in lines:
            line = target + image[1] + y * line_bytes
            for is_inside in k.branches((y >= top) & (y < top + source_height)):
                k.fill(line, byte, left if is_inside else line_bytes)
                if is_inside:
                    k.copy(line + left, source + image[0] + (y - top) * source_stride, run)
                    k.fill(line + left + run, byte, line_bytes - left - run)
