"""The instructions that multiply a few narrow values and add the products to 32-bit sums.

Each is emulated on a processor that lacks it, so that every kernel can be tested anywhere.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from ...jit import FLOAT32, INT32, DType, Value
from ...jit.isa import host_has
from ...jit.value import call_named, llvm_type
from ..halves import to_bfloat16

BFLOAT16 = np.dtype("uint16")
"""How those values are typed."""
_INT8, _INT16, _UINT8 = map(np.dtype, ("int8", "int16", "uint8"))


@dataclass(frozen=True, slots=True)
class Dot:
    """An instruction, and the tile of sums that suits it.

    Its weights are packed in panels, as [depth / group][panel][group].
    """

    feature: str
    add: Callable[["Dot", Value, Value, Value], Value]
    """sums + left * right, with the operands as vectors of int32."""
    lanes: int
    rows: int
    vectors: int
    left: DType = _UINT8
    """The type of the left side, with float32 standing for bfloat16. Right bytes are int8."""
    group: int = 4
    """How many bytes of a column go into one sum at a time."""
    step: int = 16
    """How many bytes of a row one turn of the inner loop takes. Rows are padded to a multiple."""

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def sums(self) -> DType:
        return FLOAT32 if self.left == FLOAT32 else INT32

    @property
    def is_amx(self) -> bool:
        return self.feature.startswith("amx")


def _call(name: str, like: Value, *operands: Value) -> Value:
    """Call an intrinsic whose result has the type of `like`."""
    result = call_named(like.builder, name, like.llvm.type, *(x.llvm for x in operands))
    return Value(like.builder, result, like.dtype, like.lanes)


def _neighbours_summed(products: Value, count: int) -> Value:
    first, *rest = (products.shuffle(range(i, products.lanes, count)) for i in range(count))
    return sum(rest, first)


def _emulated_bytes(dot: Dot, sums: Value, left: Value, right: Value) -> Value:
    products = left.view(dot.left).to(INT32) * right.view(_INT8).to(INT32)
    return sums + _neighbours_summed(products, 4)


def _emulated_bfloat16(dot: Dot, sums: Value, left: Value, right: Value) -> Value:
    sums += (left & -0x10000).view(FLOAT32) * (right & -0x10000).view(FLOAT32)
    return sums + (left << 16).view(FLOAT32) * (right << 16).view(FLOAT32)


def _pmaddubsw(dot: Dot, sums: Value, left: Value, right: Value) -> Value:
    """Pairs are summed in 16 bits, so two neighbouring weights must sum to 128 at most."""
    if not host_has(dot.feature):
        return _emulated_bytes(dot, sums, left, right)
    names = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    if dot.lanes == 16:
        names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    pairs = _call(f"llvm.x86.{names[0]}", left.view(_INT16), left.view(_UINT8), right.view(_INT8))
    return sums + _call(f"llvm.x86.{names[1]}", sums, pairs, pairs.like(1))


def _vpdpbusd(dot: Dot, sums: Value, left: Value, right: Value) -> Value:
    if not host_has(dot.feature):
        return _emulated_bytes(dot, sums, left, right)
    return _call(f"llvm.x86.avx512.vpdpbusd.{32 * dot.lanes}", sums, sums, left, right)


def _sdot(dot: Dot, sums: Value, left: Value, right: Value) -> Value:
    if not host_has(dot.feature):
        return _emulated_bytes(dot, sums, left, right)
    operands = sums, left.view(_INT8), right.view(_INT8)
    return _call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums, *operands)


def _smmla(dot: Dot, sums: Value, left: Value, right: Value) -> Value:
    """Two rows of eight bytes times two columns, into the sums [00, 01, 10, 11]."""
    if host_has(dot.feature):
        operands = sums, left.view(_INT8), right.view(_INT8)
        return _call("llvm.aarch64.neon.smmla.v4i32.v16i8", sums, *operands)
    for i in range(2):
        halves = left.shuffle([i, i, i + 2, i + 2]), right.shuffle([i, i + 2, i, i + 2])
        sums = _emulated_bytes(dot, sums, *halves)
    return sums


class _BFloat16(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat16)

    def __hash__(self) -> int:
        return hash(_BFloat16)


def rounded(x: Value) -> Value:
    """float32 as bfloat16, for a product. Subnormals may become zero, as they do there anyway."""
    if x.lanes < 16 or not host_has("avx512bf16"):
        return to_bfloat16(x)
    halves = x.builder.fptrunc(x.llvm, ir.VectorType(_BFloat16(), x.lanes))
    bits = x.builder.bitcast(halves, llvm_type(BFLOAT16, x.lanes))
    return Value(x.builder, bits, BFLOAT16, x.lanes)


def _vdpbf16ps(dot: Dot, sums: Value, left: Value, right: Value) -> Value:
    if not host_has(dot.feature):
        return _emulated_bfloat16(dot, sums, left, right)
    builder, halves = sums.builder, ir.VectorType(_BFloat16(), 2 * dot.lanes)
    operands = sums.llvm, *(builder.bitcast(x.llvm, halves) for x in (left, right))
    name, result = "llvm.x86.avx512bf16.dpbf16ps.512", llvm_type(FLOAT32, dot.lanes)
    return Value(builder, call_named(builder, name, result, *operands), FLOAT32, dot.lanes)


DOTS = {
    "pmaddubsw256": Dot("avx2", _pmaddubsw, lanes=8, rows=5, vectors=2),
    "pmaddubsw512": Dot("avx512bw", _pmaddubsw, lanes=16, rows=8, vectors=2),
    "vpdpbusd256": Dot("avxvnni", _vpdpbusd, lanes=8, rows=6, vectors=2),
    "vpdpbusd512": Dot("avx512vnni", _vpdpbusd, lanes=16, rows=8, vectors=2),
    "vdpbf16ps": Dot("avx512bf16", _vdpbf16ps, lanes=16, rows=8, vectors=2, left=FLOAT32),
    "sdot": Dot("dotprod", _sdot, lanes=4, rows=5, vectors=4, left=_INT8),
    "smmla": Dot("i8mm", _smmla, lanes=4, rows=4, vectors=4, left=_INT8, group=8),
    # For AMX, `add` is only what the emulation of its tiles is built from.
    "tdpbusd": Dot("amx-int8", _emulated_bytes, lanes=16, rows=32, vectors=2, step=64),
    "tdpbf16ps": Dot("amx-bf16", _emulated_bfloat16, 16, 32, 2, left=FLOAT32, step=64),
}


def may_saturate(dot: Dot) -> bool:
    """Whether the instruction sums pairs of products in 16 bits."""
    return dot.add is _pmaddubsw
