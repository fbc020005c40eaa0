"""A matrix product or convolution in the one form that gemm.cl computes."""

import math
from dataclasses import dataclass, field

from ...graph import Activation, Window
from .devices import Device
from .launch import Launch
from .programs import Program
from .tiles import Config, Problem
from .views import View, round_up_to_quad

POINTWISE_WINDOW = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0), (1, 1))
"""The window of a plain matrix, whose every row is an image of one pixel."""


@dataclass(frozen=True)
class Product:
    """The operands and epilogue of one GEMM: out = activation(a @ b + bias + residual).

    The last axis of every view is in quads (aligned vectors of four). The first two axes, outer and
    inner, are batch axes.
    """

    a: View
    """[outer, inner, images, height, width, channels]"""
    b: View
    """[outer, inner, taps * channels, n]. It may lack the rows for `a`'s padding."""
    out: View
    """[outer, inner, m, n]"""
    window: Window = POINTWISE_WINDOW
    bias: View | None = None
    """[inner * n]"""
    residual: View | None = None
    """[1, inner, m, n]"""
    activation: Activation = field(default_factory=Activation)

    def problem(self, tensor: bool) -> Problem:
        """Return the product's tuning key. `tensor` says whether tensor cores may be used."""
        outer, inner, m, n = self.out.shape
        return Problem(
            *(m, n, round_up_to_quad(self.b.shape[2]), outer * inner),
            taps=math.prod(self.window.kernel),
            stride=max(self.window.strides),
            residual=int(self.residual is not None),
            tensor=int(tensor),
        )

    def layout(self, out: View, splits: int = 1, split_depth: int = 0) -> tuple[int, ...]:
        """Return the sizes and strides that fill the `Layout` struct of product.cl."""
        a, b, w = self.a, self.b, self.window
        outer, inner, m, n = out.shape
        residual = self.residual.strides if self.residual else (0,) * 4
        return (
            *(m, n, round_up_to_quad(b.shape[2]), b.shape[2], a.shape[5]),
            *(*a.shape[3:5], *w.output, w.kernel[1], *w.strides, *w.dilations, *w.before),
            *(*a.strides[2:5], b.strides[2], residual[2], out.strides[2]),
            *(outer, inner, *a.strides[:2], *b.strides[:2], residual[1], *out.strides[:2]),
            *(splits, split_depth, out.size),
        )

    def launches(self, config: Config, device: Device) -> list[Launch]:
        """Return the launches that compute the product with `config`.

        That is one GEMM, or with split-K a GEMM into partial sums and a launch that adds them up.
        """
        tile, problem = config.tile, self.problem(config.tile.tensor)
        split_depth = -(-problem.k // (config.splits * tile.depth)) * tile.depth
        splits = -(-problem.k // split_depth)
        items = tile.groups(problem) * splits * tile.items
        all_activations = self.activation.kind != "clip"
        layout = self.layout(self.out, splits, split_depth)
        epilogue = self.bias, self.residual, self.out, layout, self.activation
        if splits == 1:
            program = tile.program(device, all_activations)
            return [Launch(program, "gemm", items, (self.a, self.b, *epilogue), tile.items)]
        parts = View.dense((splits, *self.out.shape)).transposed(range(1, 5))
        bare = None, None, parts, self.layout(parts, splits, split_depth), Activation()
        join = Program.of("product", "split_k", CURVED=int(all_activations))
        return [
            Launch(tile.program(device, False), "gemm", items, (self.a, self.b, *bare), tile.items),
            Launch(join, "join_splits", self.out.size // 4, (parts, *epilogue)),
        ]
