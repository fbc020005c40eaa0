"""The lowerings of the quantised operators, whose arithmetic `graph.quantised` defines."""

from . import conversions, elementwise, products, windows

LOWERINGS = conversions.LOWERINGS | elementwise.LOWERINGS | products.LOWERINGS | windows.LOWERINGS
