"""The instruction sets: their vector widths, register tiles and products of narrow types."""

import ctypes
import platform
from dataclasses import dataclass, replace
from functools import cache

_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18
_ARM_CAPABILITIES = {"dotprod": (16, 20), "i8mm": (26, 13)}
"""The features that LLVM does not detect: each one's entry of the auxiliary vector, and its bit."""


@dataclass(frozen=True, slots=True)
class InstructionSet:
    """The vector width and register tile for one instruction set.

    Any of them runs on any processor, if slowly: what the processor lacks is emulated.
    """

    name: str
    lanes: int
    """float32 values in a vector."""
    tile_rows: int
    tile_vectors: int
    """A product keeps `tile_rows` by `tile_vectors` sums in registers."""
    features: tuple[str, ...] = ()
    """What the processor must have for this set to be chosen, by LLVM's names."""
    byte_dot: str | None = None
    bfloat16_dot: str | None = None
    """The instructions that multiply those types, as keys of `kernels.narrow.dots.DOTS`."""
    spare_adders: bool = False
    """Whether vectors are added by units of their own, which a plain product leaves idle."""

    @property
    def panel(self) -> int:
        """The columns of a tile, and so of a panel of packed weights."""
        return self.lanes * self.tile_vectors

    def lanes_within(self, count: int) -> int:
        """The widest vector that `count` values fill."""
        return next(lanes for lanes in (self.lanes, 8, 4, 1) if lanes <= min(count, self.lanes))

    def extended(self, name: str, *features: str, **dots: str) -> "InstructionSet":
        """This set with more instructions."""
        return replace(self, name=name, features=self.features + features, **dots)  # type: ignore[arg-type]


_PORTABLE = InstructionSet("portable", lanes=4, tile_rows=4, tile_vectors=2)
_NEON = InstructionSet("neon", 4, 5, 4, ("neon",))
_AVX2 = InstructionSet("avx2", 8, 6, 2, ("avx2", "fma"), "pmaddubsw256")
_AVX512 = InstructionSet("avx512", 16, 8, 2, ("avx512f", "avx512bw"), "pmaddubsw512")
_NEON_DOT = _NEON.extended("neon_dot", "dotprod", byte_dot="sdot")
_VNNI = _AVX512.extended("avx512_vnni", "avx512vnni", byte_dot="vpdpbusd512")

INSTRUCTION_SETS = {isa.name: isa for isa in (_AVX512, _AVX2, _NEON, _PORTABLE)}
"""One set for each shape of the float32 tile."""

EXTENDED_SETS = {
    isa.name: isa
    for isa in (
        _VNNI.extended("amx", "amx-int8", "amx-bf16", byte_dot="tdpbusd", bfloat16_dot="tdpbf16ps"),
        _VNNI.extended("avx512_bf16", "avx512bf16", bfloat16_dot="vdpbf16ps"),
        _VNNI,
        _AVX512,
        _AVX2.extended("avx_vnni", "avxvnni", byte_dot="vpdpbusd256"),
        replace(_AVX2.extended("zen3", "sse4a", "vaes"), spare_adders=True),
        _AVX2,
        _NEON_DOT.extended("neon_i8mm", "i8mm", byte_dot="smmla"),
        _NEON_DOT,
        _NEON,
        _PORTABLE,
    )
}
"""Those sets and their extensions for narrow types, from the fastest down."""

_ONLY_BY_NAME = ("neon_i8mm", "neon_dot")
"""The extensions whose tests have passed in emulation alone, which are never the default."""


@cache
def host_processor() -> tuple[str, str]:
    """LLVM's name for this processor, and its features as `+avx2,-avx512f,...`.

    Linux lets a process use AMX only once it has asked, so this asks.
    """
    from llvmlite import binding

    try:
        name, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    except RuntimeError:
        return "generic", ""
    libc, request = ctypes.CDLL(None), map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA))
    if "+amx-tile" in features and libc.syscall(*request):
        features = features.replace("+amx", "-amx")
    for feature, (entry, bit) in _ARM_CAPABILITIES.items():
        if platform.machine() == "aarch64" and libc.getauxval(ctypes.c_ulong(entry)) >> bit & 1:
            features += f",+{feature}"
    return name, features


def host_has(feature: str) -> bool:
    """Whether this processor has a feature, by LLVM's name for it."""
    return f"+{feature}" in host_processor()[1].split(",")


def host_instruction_set() -> InstructionSet:
    """The default instruction set: the fastest that this processor supports."""
    candidates = (isa for name, isa in EXTENDED_SETS.items() if name not in _ONLY_BY_NAME)
    return next(isa for isa in candidates if all(map(host_has, isa.features)))
