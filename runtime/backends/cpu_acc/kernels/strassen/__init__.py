"""Large float32 products by one level of Strassen's method, which saves one multiplication in 8.

The left side's quadrants are two neighbouring rows by the two halves of a chunk of the depth. The
right side's are those halves by two neighbouring panels. The weights are packed as for the plain
product, and their sums are made as they are read, so they take no more memory or bandwidth.

The method mixes the rows of a pair. So that neither's rounding errors swamp the other, each is
scaled by a power of two to about unit length. A block with a row that cannot be scaled, such as
one with a NaN, is multiplied plainly.
"""

from .left_sides import MAX_HALF, PRODUCTS, pack_pairs, scratch_bytes
from .product import strassen_product
from .tiles import FEWEST_ROWS, multiply_pairs

__all__ = [
    "FEWEST_ROWS",
    "MAX_HALF",
    "PRODUCTS",
    "multiply_pairs",
    "pack_pairs",
    "scratch_bytes",
    "strassen_product",
]
