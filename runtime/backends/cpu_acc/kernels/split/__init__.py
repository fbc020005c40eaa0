"""Float32 products on AMX, which multiplies only bfloat16 but does so sixteen times as fast.

A float32 has 24 significant bits and a bfloat16 has 8, so each factor is split exactly into a high,
a middle and a low piece. Of the nine products of pieces, six are summed in float32. The other three
come to about as much as rounding one float32 product does.

The weights are packed as for the plain product, and are split as they are read, so they take no
more memory or bandwidth.
"""

from .pieces import MODERATE, TERMS, split_rows
from .product import scratch_bytes, split_product

__all__ = ["MODERATE", "TERMS", "scratch_bytes", "split_product", "split_rows"]
