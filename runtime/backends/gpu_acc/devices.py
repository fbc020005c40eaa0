"""Lists and selects OpenCL devices, and detects a fork that has made them unusable."""

import os
from dataclasses import dataclass
from typing import Any

import platformdirs

from ....errors import BackendError

GROUP_SIZE = 128
"""The work-group size of every kernel but the matrix product's, where the device allows it."""

FORKED_MESSAGE = (
    "OpenCL was started before this process was forked, and its drivers do not survive that; "
    "load the model after the fork, or start workers with 'spawn'"
)
_KINDS = {"gpu": 1 << 2, "accelerator": 1 << 3, "cpu": 1 << 1}
"""cl_device_type bits, in order of preference."""

_FP_INF_NAN, _FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 1, 1 << 7
_DEDICATED_LOCAL_MEMORY = 1

_LOADER_HINT = (
    "pyopencl's loader finds only the drivers that /etc/OpenCL/vendors lists; to use another, set "
    "OCL_ICD_FILENAMES to its library, such as libmali.so or libnvidia-opencl.so.1"
)

_opened_in: int | None = None


def in_forked_child() -> bool:
    """Whether this process was forked from one that had already started OpenCL.

    The drivers' threads and locks do not survive a fork, so OpenCL must not be called then.
    """
    return _opened_in is not None and _opened_in != os.getpid()


@dataclass(frozen=True)
class Device:
    """The properties of one OpenCL device, queried once."""

    name: str
    kind: str
    driver: str
    compute_units: int
    memory_bytes: int
    largest_buffer_bytes: int
    local_bytes: int
    largest_group: int
    ampere: bool
    """An NVIDIA GPU of compute capability 8.0 or later, which has cp.async and tf32."""
    handle: Any = None
    rounds_correctly: bool = False
    """Whether it can be asked to round quotients and square roots correctly."""
    nvidia_pci_address: str | None = None
    hopper: bool = False
    """An NVIDIA GPU of compute capability 9.0, the only one that has wgmma."""
    emulates_local_memory: bool = False
    """Whether its local memory is really global memory, as on Mali."""

    @property
    def group_sizes(self) -> list[int]:
        """The work-group sizes to try, largest first. A kernel may allow less than its device."""
        most = min(GROUP_SIZE, self.largest_group)
        return [1 << bits for bits in reversed(range(most.bit_length()))]

    def describe(self) -> str:
        return (
            f"{self.name} ({self.kind}, {self.compute_units} compute units, "
            f"{self.memory_bytes / 2**30:.1f} GiB; {self.driver})"
        )


def choose_device(wanted: str | None) -> Device:
    """Return the device that matches `wanted`, or by default the first, preferring GPUs.

    `wanted` is a device type or part of a name, and may end in `:index`.
    """
    devices = list_devices()
    if not wanted:
        return devices[0]
    text, _, index = wanted.casefold().rpartition(":")
    if not (text and index.isdecimal()):
        text, index = wanted.casefold(), "0"
    found = [
        d for d in devices if (text == d.kind if text in _KINDS else text in d.name.casefold())
    ]
    if int(index) >= len(found):
        present = ", ".join(f"{device.name} ({device.kind})" for device in devices)
        raise BackendError(
            f"no OpenCL device matches {wanted!r}; there are: {present}. {_LOADER_HINT}"
        )
    return found[int(index)]


def list_devices() -> list[Device]:
    """Every usable device, GPUs first. Raises BackendError, with the reason, if there is none."""
    global _opened_in
    if in_forked_child():
        raise BackendError(FORKED_MESSAGE)
    if not _has_cache_folder():  # or pyopencl would fail, as in a container with a read-only home
        os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    try:
        import pyopencl as cl
    except (ImportError, OSError) as error:
        raise BackendError(f"pyopencl cannot be imported: {error}") from error
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # the loader reports an empty list as an error
        platforms = []
    if not platforms:
        raise BackendError(
            "no OpenCL driver is installed: install your GPU's, or layertap[pocl] for the CPU. "
            + _LOADER_HINT
        )
    _opened_in = os.getpid()
    devices, faults = [], []
    for platform in platforms:
        try:
            for handle in platform.get_devices():
                if fault := _unmet_requirement(handle):
                    faults.append(f"{handle.name} {fault}")
                else:
                    devices.append(_query_device(handle))
        except cl.Error as error:
            faults.append(str(error))
    if not devices:
        raise BackendError(f"OpenCL has no usable device: {'; '.join(faults) or 'none is listed'}")
    return sorted(devices, key=lambda device: list(_KINDS).index(device.kind))


def _has_cache_folder() -> bool:
    try:
        return os.access(platformdirs.user_cache_path(ensure_exists=True), os.W_OK)
    except OSError:
        return False


def _unmet_requirement(handle: Any) -> str | None:
    """Return the first requirement of the kernels that a device fails, or None."""
    needs = {
        "is not a GPU, CPU or accelerator": handle.type & sum(_KINDS.values()),
        "is not available": handle.available,
        "has no compiler": handle.compiler_available,
        "is big-endian": handle.endian_little,
        "is older than OpenCL 1.2": not handle.version.startswith(("OpenCL 1.0", "OpenCL 1.1")),
        "has no 64-bit integers": handle.profile == "FULL_PROFILE" or "int64" in handle.extensions,
        "has no infinities": handle.single_fp_config & _FP_INF_NAN,
        "has less than 16 KiB of local memory": handle.local_mem_size >= 16 << 10,
        "takes less than 512 bytes of arguments": handle.max_parameter_size >= 512,
    }
    return next((fault for fault, met in needs.items() if not met), None)


def _query_device(handle: Any) -> Device:
    nvidia = (
        "NVIDIA" in handle.platform.name and "cl_nv_device_attribute_query" in handle.extensions
    )
    capability = handle.compute_capability_major_nv if nvidia else 0
    return Device(
        name=handle.name.strip(),
        kind=next(kind for kind, bit in _KINDS.items() if handle.type & bit),
        driver=f"{handle.platform.name} {handle.driver_version}",
        compute_units=handle.max_compute_units,
        memory_bytes=handle.global_mem_size,
        largest_buffer_bytes=handle.max_mem_alloc_size,
        local_bytes=handle.local_mem_size,
        largest_group=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        ampere=capability >= 8,
        handle=handle,
        rounds_correctly=bool(handle.single_fp_config & _FP_CORRECTLY_ROUNDED_DIVIDE_SQRT),
        nvidia_pci_address=_pci_address(handle) if nvidia else None,
        hopper=capability == 9,
        emulates_local_memory=handle.local_mem_type != _DEDICATED_LOCAL_MEMORY,
    )


def _pci_address(handle: Any) -> str:
    return f"{handle.pci_domain_id_nv:08x}:{handle.pci_bus_id_nv:02x}:{handle.pci_slot_id_nv:02x}.0"
