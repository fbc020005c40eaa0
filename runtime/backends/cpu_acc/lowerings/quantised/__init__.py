"""The lowerings of the quantised operators, whose arithmetic `graph.quantised` defines."""

from . import conv_matmul, conversions, elementwise, windows

LOWERINGS = (
    conversions.LOWERINGS | elementwise.LOWERINGS | conv_matmul.LOWERINGS | windows.LOWERINGS
)
