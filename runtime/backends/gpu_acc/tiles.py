"""The configurations of the GEMM kernel: tile sizes and split-K, and their text form."""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from .devices import Device
from .programs import Program

MAX_SPLITS = 64
_MAX_PARTIAL_SUMS = 1 << 23
_CONFIG_PATTERN = re.compile(
    r"(scalar|tensor) (\d{1,3})x(\d{1,3})x(\d{1,3}) item=(\d\d?)x(\d\d?) "
    r"slices=(\d\d?) stages=(\d) splits=(\d\d?)"
)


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
    """1 if the tensor cores may be used."""

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k


@dataclass(frozen=True, slots=True)
class Tile:
    """The compile-time parameters of gemm.cl. That file's header explains the sizes.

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
    tensor: bool = False

    @property
    def items(self) -> int:
        """The number of work-items in a work-group."""
        return self.rows * self.columns // (self.item_rows * self.item_columns) * self.slices

    @property
    def pitches(self) -> tuple[int, int]:
        """The row pitches of a and b in local memory, in quads.

        An odd pitch avoids bank conflicts.
        """
        return self.depth // 4 + 1, self.columns // 4 + self.tensor

    @property
    def local_quads(self) -> int:
        """The local memory that a work-group needs, in quads."""
        a_pitch, b_pitch = self.pitches
        ring = self.pipeline_depth * (self.rows * a_pitch + self.depth * b_pitch)
        return max(ring, (self.slices - 1) * self.rows * self.columns // 4)

    @property
    def is_valid(self) -> bool:
        """Whether the sizes meet the kernel's constraints. A file may name any tile."""
        sizes = self.rows, self.columns, self.depth, self.item_rows, self.item_columns, self.slices
        # A warp of the tensor core is 8 by 4 lanes, and one instruction is 8 deep.
        down, across, step, least = (8, 4, 8, (2, 8)) if self.tensor else (1, 1, 4, (1, 4))
        return (
            all(size.bit_count() == 1 for size in sizes)
            and least[0] <= self.item_rows <= self.rows // down
            and least[1] <= self.item_columns <= self.columns // across
            and self.item_rows * self.item_columns <= 128
            and self.depth >= step * self.slices
            and self.items >= max(self.depth, self.columns) // 4
            and self.pipeline_depth >= 2
        )

    def fits(self, device: Device) -> bool:
        """Whether the device has the local memory, group size and tensor cores needed."""
        # Strictly less: NVIDIA's driver takes a few bytes for itself.
        return (
            16 * self.local_quads < device.local_bytes
            and self.items <= min(device.largest_group, 256)
            and (device.ampere or not self.tensor)
        )

    def program(self, device: Device, all_activations: bool) -> Program:
        """Return gemm.cl's program for this tile.

        Without `all_activations` its epilogue can only clip, and it compiles faster.
        """
        return Program.of(
            *("product", "gemm_tensor" if self.tensor else "gemm_scalar", "gemm"),
            ROWS=self.rows,
            COLUMNS=self.columns,
            DEPTH=self.depth,
            ITEM_ROWS=self.item_rows,
            ITEM_COLUMNS=self.item_columns,
            ITEM_QUADS=self.item_columns // 4,
            ITEMS=self.items,
            SLICES=self.slices,
            SLICE_DEPTH=self.depth // self.slices,
            STAGES=self.pipeline_depth,
            A_PITCH=self.pitches[0],
            B_PITCH=self.pitches[1],
            LOCAL_QUADS=self.local_quads,
            ASYNC_COPY=int(device.ampere),
            CURVED=int(all_activations),
        )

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
            f"{'tensor' if t.tensor else 'scalar'} {t.rows}x{t.columns}x{t.depth} "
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
                rows, columns, depth, tall, wide, slices, pipeline_depth, match[1] == "tensor"
            )
            if tile.is_valid and 1 <= splits <= MAX_SPLITS:
                return cls(tile, splits)
        raise ValueError(f"{text[:80]!r} is not a kernel configuration")

    def suits(self, problem: Problem, device: Device) -> bool:
        """Whether the tile fits the device, and uses tensor cores only if allowed to."""
        return self.tile.fits(device) and self.tile.tensor <= problem.tensor

    def with_capped_splits(self, problem: Problem) -> "Config":
        """Return this configuration with no more splits than suit `problem`.

        Each split needs two tiles' depth of k, and the partial sums have a size limit.
        """
        splits = self.splits
        while splits > 1 and (
            problem.k < 2 * self.tile.depth * splits
            or problem.batch * problem.m * problem.n * splits > _MAX_PARTIAL_SUMS
        ):
            splits //= 2
        return Config(self.tile, splits)


FALLBACK_TILE = Tile(16, 16, 16, 4, 4)
"""The smallest tile, for a device with too little local memory or too few registers for others."""
