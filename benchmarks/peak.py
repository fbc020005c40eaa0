"""The most multiply-adds that one core can do, with nothing to load or store."""

import ctypes
import timeit

import numpy as np

from layertap.runtime.backends.cpu_acc.jit import (
    FLOAT32,
    Code,
    Int,
    fma,
    host_instruction_set,
    routine,
)
from layertap.runtime.backends.cpu_acc.jit.compiler import address_of

CHAINS, ROUNDS = 12, 2_000_000


@routine
def spin(k: Code, memory: Int, rounds: Int) -> None:
    places = [4 * k.isa.lanes * i for i in range(CHAINS + 1)]
    factor, *starts = (k.load(memory, FLOAT32, k.isa.lanes, offset=place) for place in places)
    sums = [k.variable(start) for start in starts]
    for _ in k.range(0, rounds):
        for total in sums:
            total.value = fma(factor, factor, total.value)
    for total, place in zip(sums, places[1:], strict=True):
        k.store(memory, total.value, offset=place)


def peak_flops() -> float:
    isa = host_instruction_set()
    memory = np.zeros((CHAINS + 1, isa.lanes), np.float32)
    call = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(address_of(spin, isa, {}))
    best = min(timeit.repeat(lambda: call(memory.ctypes.data, ROUNDS), number=1, repeat=50))
    return 2 * isa.lanes * CHAINS * ROUNDS / best
