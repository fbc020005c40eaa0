"""The eight tile registers of Intel's AMX, each of 16 rows of 64 bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from ...jit import INT32, Code, Value
from ...jit.isa import host_has
from ...jit.value import call_named
from .dots import Dot

ROWS, ROW_BYTES = 16, 64

_CONFIGURATION = np.zeros(64, np.uint8)
_CONFIGURATION[0], _CONFIGURATION[16:32:2], _CONFIGURATION[48:56] = 1, ROW_BYTES, ROWS


class Tiles:
    """Emits the tile instructions."""

    def __init__(self, k: Code, dot: Dot) -> None:
        self._k, self._dot = k, dot

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Set the tiles' shapes, and afterwards release them, which keeps task switches cheap."""
        k, table = self._k, self._k.stack(64)
        k.store(table, k.vector(_CONFIGURATION.view(INT32).tolist(), INT32))
        self._emit("ldtilecfg", (), self._pointer(table))
        yield
        self._emit("tilerelease", ())

    def zero(self, tile: int) -> None:
        self._emit("tilezero", (tile,))

    def load(self, tile: int, address: Value, stride: Value, reused: bool = True) -> None:
        """Load a tile. What is not `reused` soon is kept from displacing the first-level cache."""
        name = "tileloadd64" if reused else "tileloaddt164"
        self._emit(name, (tile,), self._pointer(address), stride.llvm)

    def store(self, tile: int, address: Value, stride: Value) -> None:
        self._emit("tilestored64", (tile,), self._pointer(address), stride.llvm)

    def multiply(self, sums: int, left: int, right: int) -> None:
        self._emit("tdpbusd" if self._dot.sums == INT32 else "tdpbf16ps", (sums, left, right))

    def _pointer(self, address: Value) -> Any:
        return self._k.builder.inttoptr(address.llvm, ir.PointerType())

    def _emit(self, name: str, tiles: tuple[int, ...], *operands: Any) -> None:
        numbers = map(ir.IntType(8), tiles)
        call_named(self._k.builder, f"llvm.x86.{name}", ir.VoidType(), *numbers, *operands)


class EmulatedTiles(Tiles):
    """The same operations on the stack, for a processor without AMX."""

    def __init__(self, k: Code, dot: Dot) -> None:
        super().__init__(k, dot)
        self._tiles = [k.stack(ROWS * ROW_BYTES) for _ in range(8)]

    @contextmanager
    def configured(self) -> Iterator[None]:
        yield

    def zero(self, tile: int) -> None:
        for row in self._k.range(0, ROWS):
            self._k.store(self._row(tile, row), self._k.constant(0, INT32, 16))

    def load(self, tile: int, address: Value, stride: Value, reused: bool = True) -> None:
        for row in self._k.range(0, ROWS):
            self._k.store(self._row(tile, row), self._k.load(address + row * stride, INT32, 16))

    def store(self, tile: int, address: Value, stride: Value) -> None:
        for row in self._k.range(0, ROWS):
            self._k.store(address + row * stride, self._k.load(self._row(tile, row), INT32, 16))

    def multiply(self, sums: int, left: int, right: int) -> None:
        k, dot = self._k, self._dot
        for row in k.range(0, ROWS):
            total = k.variable(k.constant(0, dot.sums, 16))  # AMX adds a tile's terms up first
            for group in k.range(0, ROWS):
                x = k.load(self._row(left, row), INT32, offset=group * 4).splat(16)
                weights = k.load(self._row(right, group), INT32, 16)
                total.value = dot.add(dot, total.value, x, weights)
            k.store(self._row(sums, row), k.load(self._row(sums, row), dot.sums, 16) + total.value)

    def _row(self, tile: int, row: Value) -> Value:
        return self._tiles[tile] + row * ROW_BYTES


def tiles_for(k: Code, dot: Dot) -> Tiles:
    return (Tiles if host_has(dot.feature) else EmulatedTiles)(k, dot)
