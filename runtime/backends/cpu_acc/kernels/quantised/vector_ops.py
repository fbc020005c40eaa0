"""The integer operations on vectors that the quantised kernels share.

These products are of 16-bit operands with their zero points already subtracted, which is exact for
any weights. The quicker ones of bytes are in `kernels.narrow`.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ...jit import INT32, Code, InstructionSet, Value, where
from ...jit.isa import host_has
from ...jit.value import call_named, llvm_type

INT8, INT16, UINT8 = map(np.dtype, ("int8", "int16", "uint8"))
BYTES = frozenset({INT8, UINT8})

_PAIRWISE = {
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
}
"""By a vector's lanes, the instruction that sums pairs of products, and the feature it needs."""

_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float32 to a whole number, which is then in its lowest bits."""


def products_per_lane(isa: InstructionSet) -> int:
    """How many products go into one 32-bit lane at a time. NEON widens them singly."""
    return 1 if "neon" in isa.features else 2


def dot(k: Code, a: Value, b: Value) -> Value:
    """A vector of int32, each the sum of `products_per_lane` neighbouring products of int16."""
    if products_per_lane(k.isa) == 1:
        return a.to(INT32) * b.to(INT32)
    (feature, name), lanes = _PAIRWISE[k.isa.lanes], a.lanes // 2
    if host_has(feature):
        sums = call_named(k.builder, name, llvm_type(INT32, lanes), a.llvm, b.llvm)
        return Value(k.builder, sums, INT32, lanes)
    products = a.to(INT32) * b.to(INT32)
    return products.shuffle(range(0, a.lanes, 2)) + products.shuffle(range(1, a.lanes, 2))


def concatenate(vectors: Sequence[Value]) -> Value:
    """Join vectors into one. Their count must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = (
        concatenate(vectors[: len(vectors) // 2]),
        concatenate(vectors[len(vectors) // 2 :]),
    )
    return first.shuffle(range(2 * first.lanes), second)


def clip_and_round(steps: Value, low: Value, high: Value) -> Value:
    """Clip, and round halves to even, into the lowest 16 bits of an int32. A NaN gives `low`."""
    clipped = where(steps > low, steps, low).at_most(high)
    return (clipped + _ROUNDER).view(INT32)


def store_partial(k: Code, address: Value, vector: Value, count: Value) -> None:
    """Store the first `count` bytes of a vector, which must be fewer than all.

    Most processors cannot mask a store of bytes.
    """
    staged, size = k.stack(vector.lanes), vector.lanes
    k.store(staged, vector)
    while size := size // 2:
        with k.when((count & size).differs(0)):
            done = count & -(2 * size)
            k.store(address, k.load(staged, UINT8, size, offset=done), offset=done)


def overlapping_indices(k: Code, start: Value | int, stop: Value, lanes: int) -> Iterator[Value]:
    """Indices of whole vectors that cover a range. The last steps back so as to end at `stop`."""
    for index in k.range(start, stop, lanes):
        yield index.at_most(stop - lanes)


def lanes_for(isa: InstructionSet, count: int) -> int:
    """How many bytes a kernel should take at a time from a run of `count`."""
    return next(lanes for lanes in (2 * isa.lanes, 4, 1) if lanes <= max(count, 1))
