"""The lowerings of the quantised operators, whose arithmetic `graph.quantised` defines."""

from . import conv_matmul as products
from . import conversions, elementwise, windows

LOWERINGS = conversions.LOWERINGS | elementwise.LOWERINGS | products.LOWERINGS | windows.LOWERINGS
