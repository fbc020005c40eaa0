"""An ITT collector that logs when each node of OpenVINO's CPU plugin begins and ends.

ITT is the interface through which VTune listens. The plugin asks for a domain by name, and reports
to it for as long as the domain's first word is not 0.
"""

import ctypes
import os
import platform
import time
from ctypes import c_char, c_int32, c_int64, c_void_p

import numpy as np
from numpy.typing import NDArray

from ..injection import machine_code
from . import collector_library

LIBRARY = "liblayertap-itt.so"
LIBRARY_VARIABLE = "INTEL_LIBITTNOTIFY64"
CAPACITY = 1 << 15
"""The log's events. It is a ring, which all threads share."""
NAME, THREAD, SECONDS, NANOSECONDS, FIELDS = range(5)
"""An event's columns. Its name is the address of a C string, or 0 at a node's end."""
_NODE_DOMAIN = b"ov::op::cpu::details"
_LIBC = "calloc", "strcmp", "clock_gettime", "pthread_self"


class _Domain(ctypes.Structure):
    _fields_ = (
        ("is_on", c_int32), ("reserved", c_void_p * 7), ("log", c_void_p), ("count", c_int64),
        *((name, c_void_p) for name in _LIBC), ("name", c_char * 32),
    )  # fmt: skip


def _field(name: str) -> str:
    return f"%{name}_at = getelementptr i8, ptr %domain, i64 {getattr(_Domain, name).offset}"


def _pointer(name: str) -> str:
    return f"{_field(name)}\n%{name} = load ptr, ptr %{name}_at"


def _logger(parameters: str, name: str) -> str:
    # TBB turns its own domains on. Those have no log.
    return f"""define void @log({parameters}) {{
        {_pointer("log")}
        %is_other = icmp eq ptr %log, null
        br i1 %is_other, label %done, label %add
      add:
        {_field("count")}
        {_pointer("pthread_self")}
        {_pointer("clock_gettime")}
        %number = atomicrmw add ptr %count_at, i64 1 monotonic
        %place = and i64 %number, {CAPACITY - 1}
        %event = getelementptr [{FIELDS} x i64], ptr %log, i64 %place
        %thread_at = getelementptr i64, ptr %event, i64 {THREAD}
        %time_at = getelementptr i64, ptr %event, i64 {SECONDS}
        %thread = call i64 %pthread_self()
        store ptr {name}, ptr %event
        store i64 %thread, ptr %thread_at
        call i32 %clock_gettime(i32 {time.CLOCK_MONOTONIC_RAW}, ptr %time_at)
        br label %done
      done:
        ret void }}"""


_SOURCES = {
    # The two ids between these arguments are large, so x86-64 passes them on the stack.
    "__itt_task_begin": _logger("ptr %domain, ptr %name", "%name"),
    "__itt_task_end": _logger("ptr %domain", "null"),
    "__itt_domain_create": f"""define internal ptr @create(ptr %wanted) {{
        %state = getelementptr i8, ptr @create, i64 -8
        %domain = load volatile ptr, ptr %state
        {_field("name")}
        {_pointer("strcmp")}
        %order = call i32 %strcmp(ptr %wanted, ptr %name_at)
        %is_nodes = icmp eq i32 %order, 0
        br i1 %is_nodes, label %nodes, label %other
      nodes:
        ret ptr %domain
      other:
        {_pointer("calloc")}
        %idle = call ptr %calloc(i64 1, i64 {ctypes.sizeof(_Domain)})
        ret ptr %idle }}""",
}


class Collector:
    """The collector of this process. It must be made before the CPU plugin is loaded."""

    def __init__(self) -> None:
        if platform.machine() != "x86_64":
            raise LookupError("timing layers needs an x86-64 processor")
        if os.environ.get(LIBRARY_VARIABLE, LIBRARY) != LIBRARY:
            raise LookupError(f"{LIBRARY_VARIABLE} names another profiler")
        libc = ctypes.CDLL(None)
        self._log = machine_code.keep_forever(np.zeros((CAPACITY, FIELDS), np.int64))
        self._domain = machine_code.keep_forever(
            _Domain(log=self._log.ctypes.data, name=_NODE_DOMAIN)
        )
        for name in _LIBC:
            setattr(self._domain, name, ctypes.cast(libc[name], c_void_p))
        symbols = machine_code.load(_SOURCES, ctypes.addressof(self._domain))
        # A name's handle is a copy of it. Only the presence of the version matters.
        copy = ctypes.cast(libc.strdup, c_void_p).value or 0
        symbols |= {"__itt_string_handle_create": copy, "__itt_api_version": copy}
        collector_library.load(LIBRARY, symbols)
        os.putenv(LIBRARY_VARIABLE, LIBRARY)
        os.putenv("INTEL_ITTNOTIFY_GROUPS", "structure")
        self._readers: set[object] = set()

    def start(self, reader: object) -> int:
        """Log until `reader` stops. Returns the number of the first event."""
        self._readers.add(reader)
        self._domain.is_on = 1
        return int(self._domain.count)

    def stop(self, reader: object, first: int) -> NDArray[np.int64]:
        """The events from number `first` on, as far as the log still has them."""
        self._readers.discard(reader)
        self._domain.is_on = bool(self._readers)
        last = self._domain.count
        return self._log.take(np.arange(max(first, last - CAPACITY), last), axis=0, mode="wrap")
