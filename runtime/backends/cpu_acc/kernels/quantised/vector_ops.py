"""The integer operations on vectors that the quantised kernels share.

Products are taken of 16-bit operands with their zero points already subtracted. The quicker
instruction on bytes that x86 has, `pmaddubsw`, saturates its sums and so gives wrong results.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ...jit import INT32, Code, InstructionSet, Value, where
from ...jit.isa import host_processor
from ...jit.value import call_named, llvm_type

INT8, INT16, UINT8 = map(np.dtype, ("int8", "int16", "uint8"))
BYTES = frozenset({INT8, UINT8})

_PAIRWISE = {
    "avx512": ("+avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    "avx2": ("+avx2", "llvm.x86.avx2.pmadd.wd"),
    "portable": ("+sse2", "llvm.x86.sse2.pmadd.wd"),
}
"""The instruction that multiplies pairs and adds each pair up, and the feature that it needs."""

_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float32 to a whole number, which is then in its lowest bits."""


def depth_of(isa: InstructionSet) -> int:
    """How many products go into one 32-bit lane at a time. NEON widens them singly."""
    return 2 if isa.name in _PAIRWISE else 1


def dot(k: Code, a: Value, b: Value) -> Value:
    """A vector of int32, each the sum of `depth_of` neighbouring products of int16."""
    if depth_of(k.isa) == 1:
        return a.to(INT32) * b.to(INT32)
    (feature, name), lanes = _PAIRWISE[k.isa.name], a.lanes // 2
    if feature in host_processor()[1].split(","):
        sums = call_named(k.builder, name, llvm_type(INT32, lanes), a.llvm, b.llvm)
        return Value(k.builder, sums, INT32, lanes)
    products = a.to(INT32) * b.to(INT32)
    return products.shuffle(range(0, a.lanes, 2)) + products.shuffle(range(1, a.lanes, 2))


def joined(vectors: Sequence[Value]) -> Value:
    """One long vector out of a power of two of them."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def rounded(steps: Value, low: Value, high: Value) -> Value:
    """Clip, and round halves to even, into the lowest 16 bits of an int32. A NaN gives `low`."""
    clipped = where(steps > low, steps, low).at_most(high)
    return (clipped + _ROUNDER).view(INT32)


def store_first(k: Code, address: Value, vector: Value, count: Value) -> None:
    """Store fewer than all of a vector's bytes. Most processors cannot mask a store of bytes."""
    staged, size = k.stack(vector.lanes), vector.lanes
    k.store(staged, vector)
    while size := size // 2:
        with k.when((count & size).differs(0)):
            done = count & -(2 * size)
            k.store(address, k.load(staged, UINT8, size, offset=done), offset=done)


def covering(k: Code, start: Value | int, stop: Value, lanes: int) -> Iterator[Value]:
    """Indices of whole vectors that cover a range. The last steps back so as to end at `stop`."""
    for index in k.range(start, stop, lanes):
        yield index.at_most(stop - lanes)


def width_for(isa: InstructionSet, count: int) -> int:
    """How many bytes a kernel should take at a time from a run of `count`."""
    return next(lanes for lanes in (2 * isa.lanes, 4, 1) if lanes <= max(count, 1))
