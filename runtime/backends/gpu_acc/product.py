"""A matrix product or convolution in the one form that gemm.cl computes."""

import math
from dataclasses import dataclass, field

from ...graph import Activation, Window
from .devices import Device
from .launch import Launch
from .programs import Program
from .tiles import Config, Problem
from .views import View, quads

POINT = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0), (1, 1))
"""The window of a plain matrix, whose every row is an image of one pixel."""


@dataclass(frozen=True)
class Product:
    """Every view is in quads. Its first two axes, outer and inner, count separate products."""

    a: View
    """[outer, inner, images, height, width, channels]"""
    b: View
    """[outer, inner, taps * channels, n]. It may lack the rows for `a`'s padding."""
    out: View
    """[outer, inner, m, n]"""
    window: Window = POINT
    bias: View | None = None
    """[inner * n]"""
    residual: View | None = None
    """[1, inner, m, n]"""
    activation: Activation = field(default_factory=Activation)

    def problem(self, tensor: bool) -> Problem:
        outer, inner, m, n = self.out.shape
        return Problem(
            *(m, n, quads(self.b.shape[2]), outer * inner),
            taps=math.prod(self.window.kernel),
            stride=max(self.window.strides),
            residual=int(self.residual is not None),
            tensor=int(tensor),
        )

    def layout(self, out: View, splits: int = 1, split_depth: int = 0) -> tuple[int, ...]:
        """The `Layout` of product.cl."""
        a, b, w = self.a, self.b, self.window
        outer, inner, m, n = out.shape
        residual = self.residual.strides if self.residual else (0,) * 4
        return (
            *(m, n, quads(b.shape[2]), b.shape[2], a.shape[5]),
            *(*a.shape[3:5], *w.output, w.kernel[1], *w.strides, *w.dilations, *w.before),
            *(*a.strides[2:5], b.strides[2], residual[2], out.strides[2]),
            *(outer, inner, *a.strides[:2], *b.strides[:2], residual[1], *out.strides[:2]),
            *(splits, split_depth, out.size),
        )

    def launches(self, config: Config, device: Device) -> list[Launch]:
        """One launch, or with split-K two and a block for the partial sums."""
        tile, problem = config.tile, self.problem(config.tile.tensor)
        split_depth = -(-problem.k // (config.splits * tile.depth)) * tile.depth
        splits = -(-problem.k // split_depth)
        items = tile.groups(problem) * splits * tile.items
        curved = self.activation.kind != "clip"
        layout = self.layout(self.out, splits, split_depth)
        epilogue = self.bias, self.residual, self.out, layout, self.activation
        if splits == 1:
            program = tile.program(device, curved)
            return [Launch(program, "gemm", items, (self.a, self.b, *epilogue), tile.items)]
        parts = View.dense((splits, *self.out.shape)).transposed(range(1, 5))
        bare = None, None, parts, self.layout(parts, splits, split_depth), Activation()
        join = Program.of("product", "split_k", CURVED=int(curved))
        return [
            Launch(tile.program(device, False), "gemm", items, (self.a, self.b, *bare), tile.items),
            Launch(join, "join_splits", self.out.size // 4, (parts, *epilogue)),
        ]
