"""A `tflite::Profiler` built in memory, to which XNNPACK reports the time of each of its kernels.

Python cannot reach an interpreter's `TfLiteContext`, which has the profiler. But a delegate is
given it, so we add one that takes no operator.
"""

import ctypes
from ctypes import c_char, c_int64, c_void_p
from functools import cache
from typing import Any

from ..injection import machine_code

MAX_KERNELS = 4096
MAX_SUBGRAPHS = 256
PROFILER_OFFSET = 104
"""Of `profiler` in `TfLiteContext`, with pointers of 64 bits."""
_ADD_EVENT, _METHODS = 5, 16
"""The place of `AddEvent` in the profiler's table of virtual methods, and room for them all."""
_DELEGATE_OPERATOR_EVENT = 8
_ALLOWS_DYNAMIC_TENSORS = 1
_NAME_LENGTH = 55


class _Kernel(ctypes.Structure):
    _fields_ = ("microseconds", c_int64), ("name", c_char * (_NAME_LENGTH + 1))


class _Profiler(ctypes.Structure):
    _fields_ = (
        ("methods", c_void_p), ("subgraph_count", c_int64), ("contexts", c_void_p * MAX_SUBGRAPHS),
        ("kernel_count", c_int64), ("kernels", c_void_p), ("room", c_int64),
    )  # fmt: skip


class _Delegate(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p), ("prepare", c_void_p), ("buffer_methods", c_void_p * 3),
        ("flags", c_int64), ("unused", c_void_p * 8),
    )  # fmt: skip


_SOURCES = {
    "ignore": "define i64 @ignore() { ret i64 0 }",
    "prepare": f"""define i32 @prepare(ptr %context, ptr %delegate) {{
        %profiler = load ptr, ptr %delegate
        %count_at = getelementptr i8, ptr %profiler, i64 {_Profiler.subgraph_count.offset}
        %count = load i64, ptr %count_at
        %fits = icmp ult i64 %count, {MAX_SUBGRAPHS}
        br i1 %fits, label %attach, label %done
      attach:
        %contexts = getelementptr i8, ptr %profiler, i64 {_Profiler.contexts.offset}
        %place = getelementptr ptr, ptr %contexts, i64 %count
        store ptr %context, ptr %place
        %more = add i64 %count, 1
        store i64 %more, ptr %count_at
        %field = getelementptr i8, ptr %context, i64 {PROFILER_OFFSET}
        store ptr %profiler, ptr %field
        br label %done
      done:
        ret i32 0 }}""",
    "add_event": f"""define void @add_event(ptr %this, ptr %name, i32 %type, i64 %time) {{
        %count_at = getelementptr i8, ptr %this, i64 {_Profiler.kernel_count.offset}
        %room_at = getelementptr i8, ptr %this, i64 {_Profiler.room.offset}
        %count = load i64, ptr %count_at
        %room = load i64, ptr %room_at
        %fits = icmp ult i64 %count, %room
        %is_kernel = icmp eq i32 %type, {_DELEGATE_OPERATOR_EVENT}
        %wanted = and i1 %fits, %is_kernel
        br i1 %wanted, label %add, label %done
      add:
        %kernels_at = getelementptr i8, ptr %this, i64 {_Profiler.kernels.offset}
        %kernels = load ptr, ptr %kernels_at
        %kernel = getelementptr [{ctypes.sizeof(_Kernel)} x i8], ptr %kernels, i64 %count
        %copy = getelementptr i8, ptr %kernel, i64 {_Kernel.name.offset}
        store i64 %time, ptr %kernel
        %more = add i64 %count, 1
        store i64 %more, ptr %count_at
        br label %copy_name  ; XNNPACK frees it afterwards
      copy_name:
        %at = phi i64 [0, %add], [%next, %copy_name]
        %from = getelementptr i8, ptr %name, i64 %at
        %to = getelementptr i8, ptr %copy, i64 %at
        %letter = load i8, ptr %from
        store i8 %letter, ptr %to
        %next = add i64 %at, 1
        %is_last = icmp eq i8 %letter, 0
        %is_full = icmp eq i64 %next, {_NAME_LENGTH}
        %ends = or i1 %is_last, %is_full
        br i1 %ends, label %done, label %copy_name
      done:
        ret void }}""",
}


@cache
def native_parts() -> tuple[int, int]:
    """The addresses of the profiler's table of methods, and of the delegate's `Prepare`."""
    code = machine_code.load(_SOURCES)
    methods = machine_code.keep_forever((c_void_p * _METHODS)(*[code["ignore"]] * _METHODS))
    methods[_ADD_EVENT] = code["add_event"]
    return ctypes.addressof(methods), code["prepare"]


class KernelProfiler:
    """The profiler of one interpreter, which must not outlive it.

    It is attached from the start, as XNNPACK keeps times only if it was when it took the graph.
    """

    def __init__(self, interpreter: Any) -> None:
        methods, prepare = native_parts()
        self._profiler = _Profiler(methods)
        self._delegate = _Delegate(
            ctypes.addressof(self._profiler), prepare, flags=_ALLOWS_DYNAMIC_TENSORS
        )
        self._fields: dict[int, c_void_p] = {}
        self._kernels: Any = None
        interpreter._delegates = [self]
        interpreter._interpreter.ModifyGraphWithDelegate(ctypes.addressof(self._delegate))

    def start(self) -> None:
        profiler = self._profiler
        if self._kernels is None:
            self._kernels = (_Kernel * MAX_KERNELS)()
            profiler.kernels = ctypes.addressof(self._kernels)
        profiler.kernel_count, profiler.room = 0, MAX_KERNELS
        self._point_contexts_at(ctypes.addressof(profiler))

    def stop(self) -> list[tuple[bytes, int]]:
        """Detach. Returns the name and the microseconds of each kernel that ran since `start`."""
        self._profiler.room = 0
        if self._profiler.kernel_count:  # otherwise XNNPACK may have yet to take the graph
            self._point_contexts_at(None)
        return [(x.name, x.microseconds) for x in self._kernels[: self._profiler.kernel_count]]

    def _point_contexts_at(self, address: int | None) -> None:
        profiler = self._profiler
        for context in profiler.contexts[: profiler.subgraph_count]:
            self._fields[context] = c_void_p.from_address(context + PROFILER_OFFSET)
        profiler.subgraph_count = 0
        for field in self._fields.values():
            field.value = address
