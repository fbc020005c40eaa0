"""Packs the right side of a product in panels as the network runs, where it is not a constant."""

from ..jit import FLOAT32, Code, Int, Words, kernel, routine
from .strided import transposed


@routine
def pack_panel(
    k: Code, target: Int, source: Int, depth: Int, columns: Int, down: Int, across: Int
) -> None:
    """Copy up to a panel's columns of a strided matrix. Spare columns repeat the last."""
    lanes, row_bytes = k.isa.lanes, 4 * k.isa.panel
    for start in k.range(0, k.isa.panel, lanes):
        starts = [source + (start + lane).at_most(columns - 1) * across for lane in range(lanes)]
        to, is_plain = target + 4 * start, across.equals(4) & (start + lanes <= columns)
        is_crosswise = down.equals(4) & (depth >= lanes) & ~is_plain
        with k.when(is_plain):
            for step in k.range(0, depth):
                vector = k.load(starts[0], FLOAT32, lanes, offset=step * down)
                k.store(to, vector, offset=step * row_bytes)
        with k.when(is_crosswise):
            for offset in k.overlapping_offsets(depth, lanes):
                square = [k.load(column, FLOAT32, lanes, offset=offset) for column in starts]
                for i, vector in enumerate(transposed(square)):
                    k.store(to + offset * k.isa.panel, vector, offset=i * row_bytes)
        with k.when(~(is_plain | is_crosswise)):
            for step in k.range(0, depth):
                vector = k.gather([column + step * down for column in starts])
                k.store(to, vector, offset=step * row_bytes)


@kernel
def pack(
    k: Code,
    pack_panel: Int,
    target: Int,
    source: Int,
    items: Words,
    depth: Int,
    columns: Int,
    down: Int,
    across: Int,
) -> None:
    """Pack right sides that are not constants. A task is (item, panel)."""
    width = k.isa.panel
    panels = (columns + width - 1) // width
    for task in k.tasks():
        column = task % panels * width
        start = source + items[task // panels] + column * across
        panel = target + task * depth * (4 * width)
        k.call(pack_panel, panel, start, depth, columns - column, down, across)
