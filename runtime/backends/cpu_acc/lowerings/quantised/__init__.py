"""The lowerings of the quantised operators, whose arithmetic `graph.quantised` defines."""

from . import blocks, conv_matmul, conversions, elementwise, windows

LOWERINGS = (
    blocks.LOWERINGS
    | conversions.LOWERINGS
    | elementwise.LOWERINGS
    | conv_matmul.LOWERINGS
    | windows.LOWERINGS
)
