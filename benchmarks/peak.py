"""The most multiply-adds that one core can do, with nothing to wait for."""

import ctypes
import time
import timeit
from functools import cache

from layertap.runtime.backends.cpu_acc.jit import (
    FLOAT32,
    INT32,
    Code,
    Int,
    fma,
    host_instruction_set,
    routine,
)
from layertap.runtime.backends.cpu_acc.jit.compiler import address_of
from layertap.runtime.backends.cpu_acc.kernels.narrow import amx
from layertap.runtime.backends.cpu_acc.kernels.narrow.dots import DOTS
from layertap.runtime.backends.cpu_acc.weights import aligned_zeros

CHAINS, ROUNDS = 12, 2_000_000
_UNROLL = 4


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


@routine
def spin_loading(k: Code, memory: Int, rounds: Int) -> None:
    """As a product's inner loop does, it loads each vector and each factor that it broadcasts."""
    lanes = k.isa.lanes
    places = [4 * lanes * i for i in range(CHAINS)]
    sums = [k.variable(k.load(memory, FLOAT32, lanes, offset=place)) for place in places]
    for turn in k.range(0, rounds // _UNROLL):
        for step in range(_UNROLL):
            start = memory + (turn & 1) * 1024 + 256 * step
            right = [k.load(start, FLOAT32, lanes, offset=4 * lanes * j) for j in range(2)]
            for i, total in enumerate(sums):
                left = k.load(start, offset=128 + i // 2 * 4)
                total.value = fma(right[i % 2], left, total.value)
    for total, place in zip(sums, places, strict=True):
        k.store(memory, total.value, offset=place)


@routine
def spin_narrow(k: Code, memory: Int, rounds: Int, *, name: str) -> None:
    dot = DOTS[name]
    if dot.is_amx:
        tiles, stride = amx.tiles_for(k, dot), k.constant(amx.ROW_BYTES)
        with tiles.configured():
            for tile in range(8):
                tiles.load(tile, memory, stride)
            for _ in k.range(0, rounds):
                for i in range(CHAINS):
                    tiles.multiply(i % 4, 4 + i // 2 % 2, 6 + i % 2)
        return
    places = [4 * dot.lanes * i for i in range(CHAINS)]
    sums = [k.variable(k.load(memory, dot.sums, dot.lanes, offset=place)) for place in places]
    right = k.load(memory, INT32, dot.lanes)
    for turn in k.range(0, rounds):
        for total, place in zip(sums, places, strict=True):
            left = k.load(memory + (turn & 64), INT32, dot.lanes, offset=place)
            total.value = dot.add(dot, total.value, left, right)
    for total, place in zip(sums, places, strict=True):
        k.store(memory, total.value, offset=place)


@cache
def peak_flops(kind: str = "float32") -> float:
    """For float32, int8 or bfloat16; that of float32 if there is no instruction for the kind."""
    isa = host_instruction_set()
    name = {"int8": isa.byte_dot, "bfloat16": isa.bfloat16_dot}.get(kind)
    address, products, rounds = address_of(spin, isa, {}), isa.lanes, ROUNDS
    if name:
        dot, address = DOTS[name], address_of(spin_narrow, isa, {"name": name})
        products = dot.lanes * dot.group // (2 if kind == "bfloat16" else 1)
        if dot.is_amx:
            products, rounds = products * amx.ROWS**2, rounds // 32
    return _best_rate(address, products, rounds)


def loaded_peak_flops() -> float:
    """The float32 peak with operands from the first-level cache. A Xeon slows its clock for it."""
    isa = host_instruction_set()
    return _best_rate(address_of(spin_loading, isa, {}), isa.lanes, ROUNDS)


def _best_rate(address: int, products: int, rounds: int) -> float:
    memory = aligned_zeros((1024,))
    call = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(address)
    timer = timeit.Timer(lambda: call(memory.ctypes.data, rounds), timer=time.thread_time)
    best = min(timer.repeat(50, number=1))
    return 2 * products * CHAINS * rounds / best
