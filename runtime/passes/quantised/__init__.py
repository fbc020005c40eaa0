"""Turns every spelling of a quantised network into the integer layers of `graph.quantised`.

The common form is the group DequantizeLinear, float operator, QuantizeLinear. TFLite is imported
as such groups, QDQ models hold them already, and the QLinear operators are spelt out into them. A
group that no rule here takes is still right: it runs in float32 between its two conversions.
"""

from ..editor import Editor
from .blocks import fuse_block_products
from .dynamic import fuse_integer_products, recognise_ranges
from .elementwise import fuse_binaries, fuse_lookups, move_stored_values
from .products import fuse_products
from .qlinear import expand_qlinear
from .windows import fuse_means, fuse_pools, fuse_resizes, recognise_stored_pools

__all__ = ["expand_qlinear", "fuse_quantised"]

_STEPS = (
    recognise_ranges,
    fuse_block_products,
    fuse_products,
    fuse_integer_products,
    fuse_binaries,
    fuse_pools,
    recognise_stored_pools,
    fuse_means,
    fuse_resizes,
    move_stored_values,
    fuse_lookups,
)


def fuse_quantised(editor: Editor) -> None:
    """Run the quantised fusions. DequantizeLinear of constants must still be unfolded."""
    if any(editor.layers("ConvInteger", "DequantizeLinear", "MatMulInteger")):
        for step in _STEPS:
            step(editor)
        editor.prune()
