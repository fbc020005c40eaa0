"""The dynamically quantised operators, and those whose weights are quantised in blocks."""

from typing import Any

import numpy as np
from ml_dtypes import uint4
from numpy.typing import NDArray

from .spelling import Rule, Spelling

Quantised = tuple[str, str, str]
"""Stored values, their scale, and their zero point or ""."""


def scaled_product(e: Spelling, x: Quantised, weights: Quantised, bias: str) -> str:
    """Add an integer product that is scaled to float32."""
    sums = e.main("MatMulInteger", x[0], weights[0], x[2], weights[2])
    scaled = e.add("Mul", e.cast(sums, np.float32), e.add("Mul", x[1], weights[1]))
    return e.biased(scaled, bias)


def _quantised(e: Spelling, x: str) -> Quantised:
    name = f"{e.layer.name}/DynamicQuantizeLinear"
    stored, scale, zero = e.append("DynamicQuantizeLinear", (x,), {}, 3, name=name)
    return stored, scale, zero


def _dynamic_matmul(e: Spelling) -> list[str]:
    x, weights, scale, zero, bias = e.inputs(5)
    return [scaled_product(e, _quantised(e, x), (weights, scale, zero), bias)]


def _integer_matmul(e: Spelling) -> list[str]:
    x, weights, x_scale, scale, x_zero, zero, bias = e.inputs(7)
    return [scaled_product(e, (x, x_scale, x_zero), (weights, scale, zero), bias)]


def _dynamic_lstm(e: Spelling) -> list[str]:
    """Spell it as a float LSTM of the rounded input. Our kernels round its state too."""
    x, w, r, *optional, w_scale, w_zero, r_scale, r_zero = e.inputs(12)
    real = []
    for weights, *parameters in ((w, w_scale, w_zero), (r, r_scale, r_zero)):
        scale, zero = (e.value(n).reshape(len(e.value(n)), 1, -1) for n in parameters)
        real.append(
            e.constant(((e.value(weights) - zero.astype(np.float32)) * scale).swapaxes(1, 2))
        )
    rounded = e.add("DequantizeLinear", *_quantised(e, x))
    return list(e.append("LSTM", (rounded, *real, *optional), dict(e.layer.attributes), 3))


def _unpacked(packed: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` values along the last axis. A byte holds the earliest in its low bits."""
    per_byte = 8 // bits
    values = np.empty((*packed.shape[:-1], packed.shape[-1] * per_byte), np.uint8)
    for place in range(per_byte):
        values[..., place::per_byte] = (packed >> (place * bits)) & ((1 << bits) - 1)
    if values.shape[-1] < count:
        raise ValueError(f"a row holds {values.shape[-1]} quantised values, not {count}")
    return values[..., :count]


def _matmul_n_bits(e: Spelling) -> list[str]:
    x, packed, scale, zero, group_index, bias = e.inputs(6)
    depth, columns, block = (e.layer.attributes[name] for name in ("K", "N", "block_size"))
    bits, blocks = e.get("bits", 4), -(-depth // block)
    e.require(bits in (2, 4, 8) and not e.get("weight_prepacked"))
    stored = _unpacked(e.value(packed).reshape(columns, -1), bits, depth).T
    scales = e.value(scale).reshape(columns, blocks).T
    zeros: NDArray[Any] = np.full(scales.shape, 1 << (bits - 1), np.uint8)
    if zero:
        zeros = e.value(zero).reshape(columns, -1)
        zeros = (_unpacked(zeros, bits, blocks) if zeros.dtype == np.uint8 else zeros).T
    if group_index or zeros.dtype != np.uint8:  # DequantizeLinear has neither
        group = e.value(group_index) if group_index else np.arange(depth) // block
        weights = e.constant((stored - zeros[group].astype(np.float32)) * scales[group])
    else:
        dtype = np.uint8 if bits == 8 else uint4
        operands = [e.constant(part.view(dtype), dtype) for part in (stored, zeros)]
        operands.insert(1, e.constant(scales))
        weights = e.add("DequantizeLinear", *operands, axis=0, block_size=block)
    return [e.biased(e.main("MatMul", x, weights), bias)]


def _gather_blocks(e: Spelling) -> list[str]:
    """Gather the rows of a table that is quantised along them, and dequantise only those."""
    table, indices, scale, zero = e.inputs(4)
    stored, bits, block = e.value(table), e.get("bits", 4), e.get("block_size", 128)
    e.require(stored.ndim == 2 and "int" in stored.dtype.name)
    e.require(e.get("gather_axis", 0) % 2 == 0 and e.get("quantize_axis", 1) % 2 == 1)
    blocks, is_packed = e.value(scale).shape[1], stored.dtype == np.uint8
    zeros = e.value(zero) if zero else np.full_like(e.value(scale), is_packed << (bits - 1))
    if is_packed:
        stored = _unpacked(stored, bits, stored.shape[1] * 8 // bits)
        zeros = _unpacked(zeros, bits, blocks) if zero else zeros
    of_column = e.integers(np.arange(stored.shape[1]) // block)
    scales, offsets = (
        e.add("Gather", e.add("Gather", name, indices), of_column, axis=-1)
        for name in (scale, e.constant(zeros))
    )
    rows = e.main("Gather", e.constant(stored, np.uint8 if is_packed else np.int8), indices)
    return [e.add("Mul", e.add("Sub", e.cast(rows, np.float32), offsets), scales)]


def _where(e: Spelling) -> list[str]:
    condition, *rest = e.inputs(9)
    sides = (e.add("DequantizeLinear", *rest[start : start + 3]) for start in (0, 3))
    return [e.add("QuantizeLinear", e.main("Where", condition, *sides), *rest[6:])]


RULES: dict[str, Rule] = {
    "DynamicQuantizeLSTM": _dynamic_lstm,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "GatherBlockQuantized": _gather_blocks,
    "MatMulIntegerToFloat": _integer_matmul,
    "MatMulNBits": _matmul_n_bits,
    "QLinearWhere": _where,
}
