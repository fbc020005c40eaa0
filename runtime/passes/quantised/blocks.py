"""Fuses a product with weights that are quantised in blocks, so that they stay small."""

import numpy as np

from ...graph import FUSED_DOMAIN, Layer
from ..editor import Editor, is_op
from ..epilogues import bias_after, epilogue

_STORED_TYPES = ("int4", "uint4", "int8", "uint8")


def fuse_block_products(editor: Editor) -> None:
    """Make a QuantisedBlockMatMul of each such MatMul, if the first backend has a kernel for it.

    Otherwise the weights are dequantised once, by folding.
    """
    for product in editor.layers("MatMul"):
        weights = editor.producer(product.inputs[1])
        if weights is None or not _is_in_blocks(weights, editor):
            continue
        operands = (product.inputs[0], *weights.inputs[:2], weights.input(2))
        block = {"block_size": weights.attributes["block_size"]}
        bare = Layer(product.name, "QuantisedBlockMatMul", operands, product.outputs, block)
        if not editor.is_preferred(bare.clone(domain=FUSED_DOMAIN), editor.tensors):
            continue
        group, bias = bias_after(product, weights.inputs[0], editor)
        group, residual, attributes = epilogue(group, editor)
        if editor.sole_reader(weights.outputs[0]) is not product:  # each product gets its own
            name = editor.graph._unique_name(weights.outputs[0])
            weights = weights.clone(outputs=(name,))
            group[0] = product.clone(inputs=(operands[0], name))
            editor.replace([product], [weights, group[0]])
        inputs, outputs = (*operands, bias, residual), group[-1].outputs
        editor.fuse([weights, *group], bare.op, inputs, outputs, block | attributes, main=group[0])


def _is_in_blocks(layer: Layer, editor: Editor) -> bool:
    """Whether a layer dequantises a constant matrix by blocks of its rows, to float32."""
    if not is_op(layer, "DequantizeLinear") or not layer.attributes.get("block_size"):
        return False
    stored = editor.constant(layer.inputs[0])
    return (
        stored is not None
        and stored.ndim == 2
        and stored.dtype.name in _STORED_TYPES
        and layer.attributes.get("axis", 1) in (0, -2)
        and all(editor.constant(name) is not None for name in layer.reads)
        and editor.tensors[layer.inputs[1]].dtype == np.float32
        and editor.tensors[layer.outputs[0]].dtype == np.float32
    )
