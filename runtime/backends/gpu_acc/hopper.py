"""Reaches Hopper's wgmma and its 227 KiB of local memory from OpenCL.

Both need the target sm_90a, which NVIDIA's OpenCL compiler cannot be asked for. But its "binary"
is PTX, as text. So a program is compiled for sm_90, edited, and handed back as a binary.
"""

import re

LOCAL_BYTES = 226 << 10

_HIDDEN = "//sm_90a "


def instruction_macros(columns: int, half: bool) -> dict[str, str]:
    """Return the macros that spell wgmma for a tile's width: the instruction, and its sums."""
    count = columns // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    kind, transposes = ("k16.f32.f16.f16", ", 0, 0") if half else ("k8.f32.tf32.tf32", "")
    operands = f"{{{registers}}}, %{count}, %{count + 1}, 1, 1, 1{transposes}"
    return {
        "WARPGROUP_INSTRUCTION": f'"wgmma.mma_async.sync.aligned.m64n{columns}{kind} {operands};"',
        "WARPGROUP_SUMS": ", ".join(f'"+f"(sums[{i}])' for i in range(count)),
    }


def retargeted(binary: bytes, local_bytes: int) -> bytes:
    """Return the PTX for sm_90a, with its instructions uncovered and its ring at full size.

    Raises ValueError if the compiler's output is not as expected.
    """
    ptx = binary.decode().replace(_HIDDEN, "")
    if "tensormap" in ptx and re.search(r"\.version (7\.\d|8\.[0-5])\b", ptx):
        raise ValueError("before PTX 8.6, drivers differ on the unit of a tensor map's strides")
    if "setmaxnreg" in ptx:  # it shares out the registers of a whole multiprocessor
        ptx = re.sub(r"(\.reqntid .*)", r"\1\n.minnctapersm 1", ptx)
    for pattern, replacement in (
        (r"\.target sm_90\b", ".target sm_90a"),
        (r"(\.shared .*small_ring\w*)\[16\]", rf"\1[{local_bytes}]"),
    ):
        ptx, found = re.subn(pattern, replacement, ptx)
        if found != 1:
            raise ValueError(f"the compiler's PTX has {found} of {pattern!r}")
    return ptx.encode()
