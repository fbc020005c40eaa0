"""The vector width and register tile that suit each instruction set."""

import platform
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True, slots=True)
class InstructionSet:
    """The vector width and register tile for one instruction set.

    These are shapes only: LLVM can build any of them for any processor, if not always well.
    """

    name: str
    lanes: int
    """float32 values in a vector."""
    tile_rows: int
    tile_vectors: int
    """A product keeps `tile_rows` by `tile_vectors` sums in registers."""

    @property
    def panel(self) -> int:
        """The columns of a tile, and so of a panel of packed weights."""
        return self.lanes * self.tile_vectors

    def lanes_within(self, count: int) -> int:
        """The widest vector that `count` values fill."""
        return next(lanes for lanes in (self.lanes, 8, 4, 1) if lanes <= min(count, self.lanes))


INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx512", lanes=16, tile_rows=8, tile_vectors=2),
        InstructionSet("avx2", lanes=8, tile_rows=6, tile_vectors=2),
        InstructionSet("neon", lanes=4, tile_rows=5, tile_vectors=4),
        InstructionSet("portable", lanes=4, tile_rows=4, tile_vectors=2),
    )
}


@cache
def host_processor() -> tuple[str, str]:
    """LLVM's name for this processor, and its features as `+avx2,-avx512f,...`."""
    from llvmlite import binding

    try:
        return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    except RuntimeError:
        return "generic", ""


def host_instruction_set() -> InstructionSet:
    """The fastest entry of INSTRUCTION_SETS that this processor supports."""
    features = set(host_processor()[1].split(","))
    if "+avx512f" in features:
        return INSTRUCTION_SETS["avx512"]
    if {"+avx2", "+fma"} <= features:
        return INSTRUCTION_SETS["avx2"]
    return INSTRUCTION_SETS["neon" if platform.machine() == "aarch64" else "portable"]
