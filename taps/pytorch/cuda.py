"""Times work on a CUDA device by events, as a call returns long before its work is done."""

import ctypes
import threading
from typing import Any

import torch

_RELAXED_CAPTURE = 2
_pump = threading.local()


class CudaDevice:
    """A device, with its pool of events.

    No event is ever destroyed, because a forked child, such as a data loader, may not call CUDA.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.name = f"cuda:{index} ({torch.cuda.get_device_name(index)})"
        self._free: list[Any] = []

    def take(self) -> Any:
        try:
            return self._free.pop()
        except IndexError:
            return torch.cuda.Event(enable_timing=True)

    def give_back(self, events: list[Any]) -> None:
        self._free += events


class Stamps:
    """Events on the current stream. As a `DeviceClock`, it times from its first to its last."""

    __slots__ = ("_device", "_events", "_stream")

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._events: list[Any] = []
        self._stream = torch.cuda.current_stream(device.index)
        self.mark()

    def __del__(self) -> None:
        self._device.give_back(self._events)

    def mark(self) -> int:
        """Record an event, and return its number."""
        self._events.append(event := self._device.take())
        event.record(self._stream)
        return len(self._events) - 1

    def stop(self) -> None:
        self.mark()

    def is_done(self) -> bool:
        _prepare_thread(self._device.index)
        return bool(self._events[-1].query())

    def elapsed_ns(self, mark: int = -1) -> int:
        return int(self._events[0].elapsed_time(self._events[mark]) * 1e6)


def _prepare_thread(index: int) -> None:
    """Let the pump's thread ask after events without harm to the program.

    In CUDA's default mode, that would spoil a graph that another thread is capturing. And on the
    default device, it would take the memory for a context that the program may not have.
    """
    if getattr(_pump, "index", None) != index:
        torch.cuda.set_device(index)
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        if ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)):
            raise RuntimeError("CUDA refused to relax this thread's capture mode")
        _pump.index = index
