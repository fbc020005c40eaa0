"""The fused GELUs, products and convolutions, and the operators that have since become standard."""

from .spelling import Rule, Spelling

_PARAMETERS = {"HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",), "Elu": ("alpha",)}
_ACTIVATIONS = {"Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish", *_PARAMETERS}


def _gelu(e: Spelling) -> list[str]:
    x, bias = e.inputs(2)
    approximate = "tanh" if e.layer.op == "FastGelu" else "none"
    return [e.main("Gelu", e.biased(x, bias), approximate=approximate)]


def _quick_gelu(e: Spelling) -> list[str]:
    (x,), alpha = e.inputs(1), e.get("alpha", 1.702)
    scaled = x if alpha == 1 else e.add("Mul", x, e.constant(alpha, e.tensors[x].dtype))
    return [e.add("Mul", x, e.main("Sigmoid", scaled))]


def _matmul(e: Spelling) -> list[str]:
    a, b = (_transposed(e, name, side) for name, side in zip(e.inputs(2), "AB", strict=True))
    product, alpha = e.main("MatMul", a, b), e.get("alpha", 1.0)
    dtype = e.tensors[e.layer.inputs[0]].dtype
    return [product if alpha == 1 else e.add("Mul", product, e.constant(alpha, dtype))]


def _transposed(e: Spelling, x: str, side: str) -> str:
    """One side of a FusedMatMul, with its axes as a MatMul takes them."""
    swaps, has_rows_first = e.get(f"trans{side}"), e.get(f"transBatch{side}")
    if not (swaps or has_rows_first) or e.rank(x) < 2:
        return x
    order = list(range(e.rank(x)))
    if has_rows_first:
        order.insert(len(order) - 2, order.pop(0))
    if swaps:
        order[-2:] = order[-1], order[-2]
    return e.add("Transpose", x, perm=order)


def _activated(e: Spelling, x: str, parameters: list[float | None]) -> str:
    name = e.get("activation")
    if name == "Clip":
        return e.add("Clip", x, *map(e.constant, parameters))
    e.require(not name or name in _ACTIVATIONS)
    given = zip(_PARAMETERS.get(name, ()), parameters, strict=False)
    return e.add(name, x, **{key: v for key, v in given if v is not None}) if name else x


def _own_attributes(e: Spelling) -> dict[str, object]:
    return {k: v for k, v in e.layer.attributes.items() if not k.startswith("activation")}


def _gemm(e: Spelling) -> list[str]:
    product = e.main("Gemm", *e.layer.inputs, **_own_attributes(e))
    return [_activated(e, product, [e.get("activation_alpha"), e.get("activation_beta")])]


def _convolution(e: Spelling) -> list[str]:
    *operands, residual = e.inputs(4)
    result = e.biased(e.main("Conv", *operands, **_own_attributes(e)), residual)
    return [_activated(e, result, e.get("activation_params", []))]


def _standard(e: Spelling) -> list[str]:
    return [e.main(e.layer.op, *e.layer.inputs, **e.layer.attributes)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu"), _gelu),
    **dict.fromkeys(("FusedMatMul", "TransposeMatMul"), _matmul),
    **dict.fromkeys(("DequantizeLinear", "GatherND", "QuantizeLinear", "Trilu"), _standard),
    "FusedConv": _convolution,
    "FusedGemm": _gemm,
    "QuickGelu": _quick_gelu,
}
