"""Turns on onnxruntime's profiling for one run, which its C API can do and its Python cannot."""

import ctypes
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ...pipe.model import now_ns
from ..recording.rows import Timing
from .nodes import Event, NodeReader

API_VERSION = 25
ENABLE_PROFILING, DISABLE_PROFILING = 415, 416
"""The places of `RunOptionsEnableProfiling` and its twin in `OrtApi`, which only ever grows."""
HIDDEN_NS_A_NODE = 2500
"""What profiling adds inside each node's own time."""
_BETWEEN_EVENTS, _PIECE_BYTES = b',\n{"cat"', 1 << 14

_decode = json.JSONDecoder(strict=False).decode  # names are written without escapes


def libraries(onnxruntime: ModuleType) -> list[Path]:
    """The wheel's C library, and then the Python extension that makes the `RunOptions`."""
    folder = Path(onnxruntime.__path__[0], "capi")
    return [*folder.glob("libonnxruntime.so*"), *folder.glob("onnxruntime_pybind11_state*.so")]


class RunProfiling:
    """Switches `RunOptions`, so that their runs write a profile."""

    def __init__(self, onnxruntime: ModuleType) -> None:
        table = ctypes.POINTER(ctypes.c_void_p)
        found = libraries(onnxruntime)
        if not found or not found[0].name.startswith("lib"):
            raise LookupError("this build has no libonnxruntime.so")
        get_base = ctypes.CFUNCTYPE(table)(("OrtGetApiBase", ctypes.CDLL(str(found[0]))))
        if not (api := ctypes.CFUNCTYPE(table, ctypes.c_uint32)(get_base()[0])(API_VERSION)):
            raise LookupError(f"its C API is older than version {API_VERSION}")
        # It returns at once, so the GIL is kept: getting it back can take milliseconds.
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
        self._enable = signature(api[ENABLE_PROFILING])
        self._disable = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(api[DISABLE_PROFILING])
        self.options_type = onnxruntime.RunOptions
        in_memory = os.access("/dev/shm", os.W_OK)
        self.folder = "/dev/shm" if in_memory else tempfile.gettempdir()

    def enable(self, options: Any, prefix: str) -> None:
        if self._enable(_native(options), os.fsencode(prefix)):
            raise LookupError("it refused to profile a run")

    def disable(self, options: Any) -> None:
        self._disable(_native(options))


def _native(options: Any) -> ctypes.c_void_p:
    """pybind11 keeps the address of the C++ object just after the Python object's header."""
    return ctypes.c_void_p.from_address(id(options) + object.__basicsize__)


class ProfiledRun:
    """The `Sample` of a run that is given `options`: the program's own, or else new ones.

    Each has a private folder for its profile, so threads and forks cannot meet, and nothing
    outlives the call.
    """

    def __init__(self, profiling: RunProfiling, nodes: NodeReader, options: Any = None) -> None:
        began_ns = now_ns()
        self._profiling, self._nodes, self._profile = profiling, nodes, b""
        self._folder = f"{profiling.folder}/layertap-{os.urandom(8).hex()}"
        self.options = options or profiling.options_type()
        # For a call that a signal handler's exception ends before `stop`.
        self._undoing = weakref.finalize(self, _undo, profiling, self.options, self._folder)
        os.mkdir(self._folder, 0o700)  # noqa: PTH102
        profiling.enable(self.options, f"{self._folder}/run")
        self.cost_ns = now_ns() - began_ns

    def stop(self) -> None:
        began_ns = now_ns()
        self._profiling.disable(self.options)
        try:
            for name in os.listdir(self._folder):  # noqa: PTH208
                path = f"{self._folder}/{name}"
                with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                    os.unlink(path)  # noqa: PTH108
                    self._profile = file.readall()
        finally:
            os.rmdir(self._folder)  # noqa: PTH106
        self._undoing.detach()
        self.options = None
        self.cost_ns += now_ns() - began_ns

    def timings(self, start_ns: int, end_ns: int) -> Iterator[Timing]:
        profile, self._profile = self._profile, b""
        if not profile:
            raise LookupError("onnxruntime wrote no profile")
        outside_nodes_ns = end_ns - start_ns
        for timing in self._nodes.read(_events(profile), start_ns):
            outside_nodes_ns -= timing.own_ns
            self.cost_ns += HIDDEN_NS_A_NODE
            yield timing
        self.cost_ns += max(outside_nodes_ns, 0)


def _events(profile: bytes) -> Iterator[Event]:
    """Parse a profile a piece at a time, as the whole could hold the GIL for many milliseconds."""
    start, end = profile.index(b"[") + 1, profile.rindex(b"]")
    while start < end:
        stop = profile.find(_BETWEEN_EVENTS, start + _PIECE_BYTES, end)
        stop = end if stop < 0 else stop
        yield from _decode(f"[{profile[start:stop].decode(errors='replace')}]")
        start = stop + 1


def _undo(profiling: RunProfiling, options: Any, folder: str) -> None:
    profiling.disable(options)
    shutil.rmtree(folder, ignore_errors=True)
