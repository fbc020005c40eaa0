"""Times every module of one call of a model."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...pipe.model import now_ns
from ...pipe.pacing import paced
from ..injection.interruptions import pass_on_interruption
from ..recording.rows import Row, Shapes, Timing
from .arguments import Keywords, first_tensor
from .cuda import CudaDevice, Stamps
from .modules import ModuleEntry, entries_of, entry_of

MAX_MODULE_CALLS = 50_000
"""In one sample. The time of any further ones is their parent's own."""
HIDDEN_NS_A_CALL = 5000
"""What a timed call costs outside its stamps, as it leaves the caches colder for the model."""

Run = Callable[..., Any]
"""Makes a module's call as PyTorch would, given its arguments."""
Caller = Callable[[nn.Module, Run, tuple[Any, ...], Keywords], Any]


class ModuleTree:
    """The modules of a model, as they were when it was last walked, and their rows."""

    def __init__(self, root_name: str) -> None:
        self.root_name = root_name
        self.entries: dict[int, ModuleEntry] = {}
        self._rows: dict[tuple[object, ...], Row] = {}

    def row(self, call: "ModuleCall", parent: Row | None, device: CudaDevice | None) -> Row:
        entry = call.entry
        key = entry.path, entry.op, call.device, call.dtype, device, parent
        if key not in self._rows:
            name, module = entry.path, entry.path or None
            if parent is None:
                name = self.root_name
            elif not entry.path:  # it is no child of the model, as one that `forward` makes
                name, module = f"{parent.name}/{entry.op}", parent.module
            elif name == self.root_name:
                name += "'"
            backend = call.device.type.upper() if call.device else parent and parent.backend
            self._rows[key] = Row(
                name, entry.op, backend or ("CUDA" if device else "CPU"), module,
                device=device.name if device else None, cost=entry.cost(call.dtype),
            )  # fmt: skip
        return self._rows[key]


@dataclass(slots=True)
class ModuleCall:
    """One call of a module. On a device, `start` and `end` are the numbers of events."""

    entry: ModuleEntry
    parent: int
    start: int = 0
    end: int = 0
    stamping_ns: int = 0
    """The time that timing it took, around it."""
    inputs: Shapes = ()
    outputs: Shapes = ()
    device: torch.device | None = None
    dtype: torch.dtype | None = None


class ModuleSample:
    """The `Sample` of a model's call. While it lasts, its thread's modules go through `call`."""

    def __init__(
        self,
        root: nn.Module,
        tree: ModuleTree,
        thread: threading.local,
        device: CudaDevice | None,
        stamps: Stamps | None,
    ) -> None:
        self._root: nn.Module | None = root
        self._tree, self._thread = tree, thread
        self._device, self._stamps = device, stamps
        self._stamp = stamps.mark if stamps else now_ns
        self._calls: list[ModuleCall] = []
        self._current, self._has_walked = -1, False
        self._failure: Exception | None = None
        self.cost_ns = 0

    def call(
        self, module: nn.Module, run: Run, arguments: tuple[Any, ...], keywords: Keywords
    ) -> Any:
        """Call a module and time it. If timing it fails, the call is made all the same."""
        entry_ns, parent = now_ns(), self._current
        call = self._begin(module, arguments, keywords)
        if call is None:
            return run(*arguments, **keywords)
        result, start_ns = None, now_ns()
        try:
            return (result := run(*arguments, **keywords))
        finally:
            end_ns, self._current = now_ns(), parent
            try:
                call.end = self._stamp() if self._stamps else end_ns
                call.start = call.start if self._stamps else start_ns
                if call.entry.is_compiled:
                    self._thread.caller = self.call
                if (tensor := first_tensor((result,))) is not None:
                    call.outputs = _shapes(tensor)
                    call.device, call.dtype = tensor.device, tensor.dtype
            except Exception as error:
                pass_on_interruption(error)
                self._failure = error
            call.stamping_ns = start_ns - entry_ns + now_ns() - end_ns

    def stop(self) -> None:
        self._root = None
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure

    def timings(self, start_ns: int, end_ns: int) -> list[Timing]:
        calls, stamps = self._calls, self._stamps
        self.cost_ns = sum(call.stamping_ns + HIDDEN_NS_A_CALL for call in calls)
        if stamps is not None:
            for call in calls:
                call.start = start_ns + stamps.elapsed_ns(call.start)
                call.end, call.stamping_ns = start_ns + stamps.elapsed_ns(call.end), 0
        own_ns = [call.end - call.start for call in calls]
        for call in calls[1:]:
            own_ns[call.parent] -= call.end - call.start + call.stamping_ns
        timings: list[Timing] = []
        for call, time_ns in paced(zip(calls, own_ns, strict=True)):
            parent = timings[call.parent].row if timings else None
            row = self._tree.row(call, parent, self._device)
            timings.append(Timing(row, call.start, time_ns, parent, call.inputs, call.outputs))
        return timings

    def _begin(
        self, module: nn.Module, arguments: tuple[Any, ...], keywords: Keywords
    ) -> ModuleCall | None:
        if self._failure or len(self._calls) >= MAX_MODULE_CALLS or is_tracing():
            return None
        try:
            call = ModuleCall(self._entry(module), self._current)
            tensor = first_tensor(arguments if not keywords else (*arguments, *keywords.values()))
            if tensor is not None:
                call.inputs = _shapes(tensor)
            if self._stamps is not None:
                if torch.cuda.is_current_stream_capturing():
                    return None
                call.start = self._stamp()
        except Exception as error:
            pass_on_interruption(error)
            self._failure = error
            return None
        self._current = len(self._calls)
        self._calls.append(call)
        if call.entry.is_compiled:
            self._thread.caller = None
        return call

    def _entry(self, module: nn.Module) -> ModuleEntry:
        """A module's entry. The model is walked again if it has changed, once a sample at most."""
        entry = self._tree.entries.get(id(module))
        is_compiled = module._compiled_call_impl is not None
        if entry and entry.reference() is module and (entry.is_compiled or not is_compiled):
            return entry
        if self._has_walked or self._root is None:
            return entry_of(module, "")
        self._tree.entries, self._has_walked = entries_of(self._root), True
        return self._entry(module)


def is_tracing() -> bool:
    """Whether modules are being run to make a graph, which is no inference."""
    return bool(torch.compiler.is_compiling() or torch._C._is_tracing())


def _shapes(tensor: torch.Tensor) -> Shapes:
    return () if tensor.is_nested else (tuple(tensor.shape),)
