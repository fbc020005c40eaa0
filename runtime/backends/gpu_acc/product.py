"""A matrix product or convolution in the one form that gemm.cl computes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...graph import Activation, Window
from ...graph.sizes import example, is_symbolic, require, smaller
from .devices import Device
from .launch import Launch
from .programs import Program, curved, type_macros
from .tiles import Config, Problem, Tile
from .views import FLOAT, HALF, Block, View, round_up

POINTWISE_WINDOW = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0), (1, 1))
"""The window of a plain matrix, whose every row is an image of one pixel."""

_BESIDE = (0, 6), (5, 6), (3, 1)
"""In gemm.cl, `a` and the residual may lie beside `out`, and the bias beside `b`."""


class Precision(NamedTuple):
    """How a product's operands are stored. Its sums are always float32."""

    dtype: np.dtype[Any]
    tensor: bool
    """Whether the tensor cores take them. They read `b` by columns, and other kernels by rows."""

    @classmethod
    def on(cls, device: Device, half: bool, fast_math: bool) -> "Precision":
        return cls(HALF if half else FLOAT, device.ampere and (half or fast_math))

    @property
    def lanes(self) -> int:
        """The number of elements that the kernel reads or writes at once."""
        return 16 // self.dtype.itemsize if self.tensor else 4


class RowNorm(NamedTuple):
    """The operands of row_norm.cl."""

    column_sums: View | None
    """[n], in float32. None for an RMS norm."""
    epsilon: float
    kept: Sequence[View | None]
    """If other layers read the norm's result: that as dense [m, k], and its scale and bias."""


@dataclass(frozen=True)
class Product:
    """One GEMM with its epilogue: out = activation((a @ b + bias) * gain + residual).

    The last axis of every view lies in aligned vectors of the precision's lanes; for the tensor
    cores, that of `b` transposed. The first two axes, outer and inner, are batch axes.
    """

    a: View
    """[outer, inner, images, height, width, channels]"""
    b: View
    """[outer, inner, taps * channels, n]. Its other axis need not be padded."""
    out: View
    """[outer, inner, m, n]"""
    window: Window = POINTWISE_WINDOW
    bias: View | None = None
    """[inner * n], in float32"""
    residual: View | None = None
    """[1, inner, m, n]"""
    activation: Activation = field(default_factory=Activation)
    gain: View | None = None
    """Like `bias`."""
    tensor: bool = False
    zeros: Block = field(default_factory=lambda: Block(0, lasting=True))
    """Where NVIDIA's GPUs join split-K. It grows to fit, and products may share it."""
    norm: RowNorm | None = None
    """How the rows of `a` are normalised first. Only for float16 on the tensor cores."""

    @property
    def precision(self) -> Precision:
        return Precision(self.a.dtype, self.tensor)

    @property
    def reads(self) -> list[View]:
        return [x for x in (self.a, self.b, self.bias, self.gain, self.residual) if x]

    @property
    def problem(self) -> Problem:
        """The product's tuning key."""
        outer, inner, m, n = self.out.shape
        return Problem(
            *(m, n, round_up(self.b.shape[2]), outer * inner),
            taps=math.prod(self.window.kernel),
            stride=max(self.window.strides),
            residual=int(self.residual is not None),
            tensor=int(self.tensor),
            half=int(self.a.dtype == HALF),
        )

    @property
    def _has_plain_matrices(self) -> bool:
        """Whether a tensor map can describe each operand."""
        return (
            self.problem.is_plain
            and self.window == POINTWISE_WINDOW
            and self.a.shape[3:5] == (1, 1)
            and self.b.shape[3] == self.out.shape[3]
            and self.a.shape[2] > 1
            and self.a.strides[2] > 0
            and self.b.strides[3] > 0
        )

    def layout(self, out: View, splits: int = 1, split_depth: int = 0) -> tuple[int, ...]:
        """Return the sizes and strides that fill the `Layout` struct of product.cl."""
        a, b, w, lines = self.a, self.b, self.window, 3 if self.tensor else 2
        outer, inner, m, n = out.shape
        residual = self.residual.strides if self.residual else (0,) * 4
        return (
            *(m, n, round_up(b.shape[2]), b.shape[lines], a.shape[5]),
            *(*a.shape[3:5], *w.output, w.kernel[1], *w.strides, *w.dilations, *w.before),
            *(*a.strides[2:5], b.strides[lines], residual[2], out.strides[2]),
            *(outer, inner, *a.strides[:2], *b.strides[:2], residual[1], *out.strides[:2]),
            *(splits, split_depth, out.size),
        )

    def launches(self, config: Config, device: Device) -> list[Launch]:
        """Return the launches that compute the product with `config`.

        That is one GEMM, and for split-K a second launch that adds up the partial sums, unless the
        first can. There are none if the configuration cannot read these operands.
        """
        tile, problem, dtype = config.tile, self.problem, self.out.dtype
        if self.norm:
            return self._normalising(tile, self.norm) if tile.can_normalise else []
        split_depth = round_up(-(-problem.k // config.splits), tile.step(problem))
        splits = -(-problem.k // split_depth) if config.splits > 1 else 1
        groups = tile.groups(problem)
        layout = self.layout(self.out, splits, split_depth)
        epilogue = self.bias, self.gain, self.residual, self.out, layout, self.activation

        def gemm(program: Program, *rest: Any) -> Launch:
            items = groups * splits * tile.items
            return Launch(program, "gemm", items, (self.a, self.b, *rest), tile.items, _BESIDE)

        whole = tile.program(dtype, dtype, curved(self.activation))
        if tile.kind == "stream":
            count = smaller(groups, device.compute_units)
            arguments = self.a, self.b, View.dense((count, 64), np.dtype(np.int32)), *epilogue
            launch = Launch(whole, "gemm", count * tile.items, arguments, tile.items)
            return [launch] if self._has_plain_matrices else []
        if splits == 1:
            return [gemm(whole, None, *epilogue)]
        if device.ampere and config.joins_in_kernel:
            parts = View.dense((groups, splits - 1, tile.rows, tile.columns), block=self.zeros)
            room = example(parts.nbytes) * (1 + is_symbolic([parts.nbytes]))
            require(parts.nbytes <= room)
            self.zeros.nbytes = max(self.zeros.nbytes, room)
            joining = tile.program(dtype, dtype, curved(self.activation), joins=True)
            return [gemm(joining, parts, *epilogue)]
        parts = View.dense((splits, *self.out.shape)).transposed(range(1, 5))
        bare = parts, self.layout(parts, splits, split_depth), Activation()
        join = Program.of(
            "product", "split_k", CURVED=curved(self.activation), **type_macros(OUT=dtype)
        )
        return [
            gemm(tile.program(dtype, FLOAT, 0), *[None] * 4, *bare),
            Launch(join, "join_splits", self.out.size // 4, (parts, *epilogue)),
        ]

    def _normalising(self, tile: Tile, norm: RowNorm) -> list[Launch]:
        """Return the launch with row_norm.cl. It is never split, and may have more groups."""
        problem, warps = self.problem, tile.items // 32
        groups = tile.groups(problem) + (-(-problem.m // (2 * warps)) if norm.kept else 0)
        program = tile.program(HALF, HALF, curved(self.activation), norm=1 + bool(norm.kept))
        arguments = (
            *(self.a, self.b, None, self.bias, self.gain, self.residual, self.out),
            *(self.layout(self.out, 1, problem.k), self.activation),
            *(norm.column_sums, norm.epsilon, *norm.kept),
        )
        return [Launch(program, "gemm", groups * tile.items, arguments, tile.items, _BESIDE)]
