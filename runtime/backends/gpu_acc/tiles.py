"""The configurations of the GEMM kernel: tile sizes and split-K, and their text form."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, cast

import numpy as np

from . import hopper
from .devices import Device
from .programs import Program, type_macros
from .views import HALF

Kind = Literal["scalar", "direct", "tensor", "warpgroup", "stream"]
"""Portable; portable without local memory; mma.sync; wgmma; and wgmma fed by the copy engine."""

MODES = "float32", "fast_math", "float16"
MAX_SPLITS = 64
_MAX_PARTIAL_SUMS = 1 << 23
_CONFIG_PATTERN = re.compile(
    r"(scalar|direct|tensor|warpgroup|stream) (\d{1,3})x(\d{1,3})x(\d{1,3}) item=(\d\d?)x(\d\d?) "
    r"slices=(\d\d?) stages=(\d) splits=(\d\d?)"
)
_FILES = {
    "scalar": ("gemm_scalar", "gemm_ring", "epilogue", "gemm"),
    "direct": ("gemm_scalar", "gemm_direct", "epilogue", "gemm"),
    "tensor": ("tensor_tiles", "gemm_tensor", "gemm_ring", "epilogue", "gemm"),
    "warpgroup": ("tensor_tiles", "gemm_warpgroup", "gemm_ring", "epilogue", "gemm"),
    "stream": ("tensor_tiles", "gemm_warpgroup", "epilogue", "gemm_stream"),
}


class Problem(NamedTuple):
    """The sizes and features of a product that decide its best configuration.

    It is the key of a tuning result.
    """

    m: int
    n: int
    k: int
    batch: int
    taps: int
    stride: int
    residual: int
    tensor: int
    """1 if the operands are laid out for the tensor cores."""
    half: int = 0
    """1 if they are float16."""

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def is_plain(self) -> bool:
        """Whether it is one product of two matrices, with columns that gemm_stream.cl can take."""
        return self.batch == self.taps == self.stride == 1 and not self.n % 32

    @property
    def mode(self) -> str:
        return MODES[2 if self.half else self.tensor]


@dataclass(frozen=True, slots=True)
class Tile:
    """The compile-time parameters of gemm.cl. Its header and gemm_ring.cl's explain the sizes.

    `pipeline_depth` is the number of tiles that the software pipeline holds in local memory. The
    kernel and the stored files spell it `STAGES` and `stages=`.
    """

    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    slices: int = 1
    pipeline_depth: int = 2
    kind: Kind = "scalar"

    @property
    def tensor(self) -> bool:
        """Whether it runs on the tensor cores."""
        return self.kind == "tensor" or self.needs_hopper

    @property
    def needs_hopper(self) -> bool:
        return self.kind in ("warpgroup", "stream")

    @property
    def team(self) -> int:
        """The number of work-items that cover the tile once."""
        return self.rows * self.columns // (self.item_rows * self.item_columns)

    @property
    def items(self) -> int:
        """The number of work-items in a work-group."""
        return self.team * self.slices + 128 * (self.kind == "stream")

    @property
    def local_quads(self) -> int:
        """The local memory that a work-group needs, in units of 16 bytes."""
        if self.kind == "direct":
            return 1
        stage = (self.rows + self.columns) * self.depth // 4 + self.rows * (not self.tensor)
        if self.kind == "stream":
            return self.pipeline_depth * stage + 32  # with its tensor maps and barriers
        return max(self.pipeline_depth * stage, (self.slices - 1) * self.rows * self.columns // 4)

    @property
    def is_valid(self) -> bool:
        """Whether the sizes meet the kernel's constraints. A file may name any tile."""
        if self.item_rows * self.item_columns > 128 or self.pipeline_depth < 2:
            return False
        if self.needs_hopper:
            # Four warps take bands of 64 rows across the whole tile, 128 bytes deep.
            teams = [(1, 1), (2, 1)]
            if self.kind == "stream":
                teams = [(1, 2), (2, 1), *[(3, 1)] * (self.item_rows * self.item_columns <= 96)]
            return (
                (self.depth, self.columns) == (32, 4 * self.item_columns)
                and self.item_rows in (2, 4)
                and (self.rows / (32 * self.item_rows), self.slices) in teams
                and self.columns in range(32, 257, 32)
                and self.rows <= 256
            )
        sizes = self.rows, self.columns, self.depth, self.item_rows, self.item_columns, self.slices
        # A warp of the tensor core is 8 by 4 lanes, and one instruction is 8 deep.
        down, across, step, least = (8, 4, 8, (2, 8)) if self.tensor else (1, 1, 4, (1, 4))
        return (
            all(size.bit_count() == 1 for size in sizes)
            and least[0] <= self.item_rows <= self.rows // down
            and least[1] <= self.item_columns <= self.columns // across
            and self.depth >= step * self.slices
            and self.items >= max(self.depth, self.columns) // 4
            and (self.slices == 1 or self.kind != "direct")
        )

    @property
    def can_normalise(self) -> bool:
        """Whether row_norm.cl can be part of its kernel."""
        return self.kind in ("tensor", "warpgroup") and self.depth >= 16

    def fits(self, device: Device) -> bool:
        """Whether the device has the local memory, group size and tensor cores needed."""
        if self.needs_hopper:
            return device.hopper and 16 * self.local_quads <= hopper.LOCAL_BYTES
        # Strictly less: NVIDIA's driver takes a few bytes for itself.
        return (
            16 * self.local_quads < device.local_bytes
            and self.items <= min(device.largest_group, 256)
            and (device.ampere or not self.tensor)
        )

    def fitted(self, device: Device) -> "Tile | None":
        """Return this tile, or the nearest smaller one that fits the device, if there is one."""
        tile = self
        while tile.is_valid and not tile.fits(device):
            crowded = tile.items > device.largest_group
            if tile.pipeline_depth > 2 and not crowded:
                tile = replace(tile, pipeline_depth=tile.pipeline_depth - 1)
            elif tile.slices > 1:
                tile = replace(tile, slices=tile.slices // 2, depth=tile.depth // 2)
            elif tile.depth > 8 and not crowded:
                tile = replace(tile, depth=tile.depth // 2)
            elif tile.rows >= tile.columns:
                tile = replace(tile, rows=tile.rows // 2)
            else:
                tile = replace(tile, columns=tile.columns // 2)
        return tile if tile.is_valid else None

    def step(self, problem: Problem) -> int:
        """Return how much of k the kernel takes at a time."""
        return self.depth << (problem.half and self.tensor)

    def program(
        self,
        operands: np.dtype[Any],
        result: np.dtype[Any],
        curved: int,
        joins: bool = False,
        norm: int = 0,
    ) -> Program:
        """Return the program for this tile and these types.

        One that `joins` adds up splits, and one with a `norm` normalises its rows. For a `norm` of
        2 it also writes them.
        """
        half, warpgroup, files = operands == HALF, self.needs_hopper, _FILES[self.kind]
        program = Program.of(
            *("product", *files[:2], *["row_norm"] * bool(norm), *files[2:]),
            ROWS=self.rows,
            COLUMNS=self.columns,
            DEPTH=self.depth,
            ITEM_ROWS=self.item_rows,
            ITEM_COLUMNS=self.item_columns,
            ITEM_QUADS=self.item_columns // 4,
            ITEMS=self.items,
            TEAM=self.team,
            SLICES=self.slices,
            SLICE_DEPTH=self.depth // self.slices,
            STAGES=self.pipeline_depth,
            LOCAL_QUADS=self.local_quads,
            CURVED=curved,
            JOINS=int(joins),
            NORM=norm,
            HALVES=int(half),
            OCTETS=int(self.tensor and result == HALF),
            **type_macros(IN=operands, OUT=result),
            **(
                {"WARPGROUP": "", **hopper.instruction_macros(self.columns, half)}
                if warpgroup
                else {}
            ),
        )
        return replace(program, hopper_local_bytes=16 * self.local_quads * warpgroup)

    def groups(self, problem: Problem) -> int:
        """Return the number of work-groups that cover the output, before any split-K."""
        return problem.batch * -(-problem.m // self.rows) * -(-problem.n // self.columns)


@dataclass(frozen=True, slots=True)
class Config:
    """A GEMM configuration: a tile, and the number of work-groups that split k (split-K)."""

    tile: Tile
    splits: int = 1

    def __str__(self) -> str:
        t = self.tile
        return (
            f"{t.kind} {t.rows}x{t.columns}x{t.depth} "
            f"item={t.item_rows}x{t.item_columns} slices={t.slices} stages={t.pipeline_depth} "
            f"splits={self.splits}"
        )

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def parse(cls, text: str) -> Self:
        """Parse the text that `str` gives. Raises ValueError if the kernel cannot run it."""
        if match := _CONFIG_PATTERN.fullmatch(text):
            rows, columns, depth, tall, wide, slices, pipeline_depth, splits = map(
                int, match.groups()[1:]
            )
            tile = Tile(
                rows, columns, depth, tall, wide, slices, pipeline_depth, cast(Kind, match[1])
            )
            if tile.is_valid and 1 <= splits <= MAX_SPLITS:
                return cls(tile, splits)
        raise ValueError(f"{text[:80]!r} is not a kernel configuration")

    @property
    def joins_in_kernel(self) -> bool:
        """Whether one work-item can add up the splits' sums sooner than a second launch could."""
        return (self.splits - 1) * self.tile.item_rows * self.tile.item_columns <= 256

    def suits(self, problem: Problem, device: Device) -> bool:
        """Whether the tile fits the device, and reads the operands as they are laid out."""
        if self.tile.kind == "stream" and not (problem.is_plain and self.splits == 1):
            return False
        return self.tile.fits(device) and self.tile.tensor == problem.tensor

    def with_capped_splits(self, problem: Problem) -> "Config":
        """Return this configuration with no more splits than suit `problem`.

        Each split needs two tiles' depth of k, and the partial sums have a size limit.
        """
        splits = self.splits
        while splits > 1 and (
            problem.k < 2 * self.tile.step(problem) * splits
            or problem.batch * problem.m * problem.n * splits > _MAX_PARTIAL_SUMS
        ):
            splits //= 2
        return Config(self.tile, splits)
