"""The state of the GPU, as facts about the inferences that ran just before the pump read it."""

import functools
import logging
from typing import Any

import numpy as np

from ....pipe.model import NOT_MEASURED, Column, Fact, facts, now_ns
from ....pipe.service.evidence.calls import Calls
from .devices import Device, in_forked_child
from .memory import DeviceMemory

log = logging.getLogger(__name__)

_FRESH_NS = 1_000_000_000
"""A reading says nothing about an inference that ended longer ago: an idle GPU slows its clock."""


class GpuEvidence:
    """An evidence source for the memory that GpuAcc holds, and for what NVML knows of its card."""

    def __init__(self, device: Device, memory: DeviceMemory) -> None:
        self._device, self._memory = device, memory

    def __call__(self, calls: Calls) -> dict[Fact, Column]:
        if in_forked_child() or not self._memory.used_bytes:
            return {}
        levels = {facts.GPU_MEMORY: self._memory.used_bytes}
        if self._card is not None:
            levels |= _read_card(self._card)
        fresh = calls.end_ns > now_ns() - _FRESH_NS
        return {fact: np.where(fresh, level, NOT_MEASURED) for fact, level in levels.items()}

    @functools.cached_property
    def _card(self) -> Any:
        """NVML's handle of the device, or None. It is opened on the pump's thread."""
        if self._device.nvidia_pci_address is None:
            return None
        import pynvml

        try:
            pynvml.nvmlInit()
            card = pynvml.nvmlDeviceGetHandleByPciBusId(self._device.nvidia_pci_address)
            _read_card(card)
        except pynvml.NVMLError as error:
            log.info("the clock of %s cannot be read: %s", self._device.name, error)
            return None
        return card


def _read_card(card: Any) -> dict[Fact, int]:
    import pynvml as nvml

    reasons = nvml.nvmlDeviceGetCurrentClocksEventReasons(card)
    power = nvml.nvmlClocksEventReasonSwPowerCap | nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
    heat = nvml.nvmlClocksEventReasonSwThermalSlowdown | nvml.nvmlClocksEventReasonHwThermalSlowdown
    return {
        facts.GPU_FREE_MEMORY: nvml.nvmlDeviceGetMemoryInfo(card).free,
        facts.GPU_CLOCK: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM) * 10**6,
        facts.GPU_POWER_THROTTLED: int(bool(reasons & power)),
        facts.GPU_THERMAL_THROTTLED: int(bool(reasons & heat)),
    }
