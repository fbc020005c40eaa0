"""Stands in for `Module.__call__`, to time each model's calls and to sample its modules.

Hooks would be simpler. But they travel with a pickled or copied module, turn off the fast path of
`TransformerEncoder`, and break `torch.compile`'s graphs.
"""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..injection.environment import tell_launcher, tell_of_error
from ..injection.interruptions import pass_on_interruption
from ..injection.proofs import why_unproved
from ..recording.calls import Detail, Signature
from ..recording.tap_service import tap_service
from .arguments import Keywords, call_key
from .cuda import Stamps
from .models import Models, TappedModule
from .sample import Caller, ModuleSample, is_tracing

KNOWN_VERSIONS = (2, 7), 2
_PLAIN_NAMES = "_compiled_call_impl", "_call_impl"
"""All that PyTorch's own `__call__` reads, if it is the one that ours can repeat."""


def attach(_: ModuleType) -> None:
    """Tap every module of this process, including those that exist already."""
    folder = Path(torch.__path__[0])
    files = [folder / "nn/modules/module.py", *folder.glob("_dynamo/eval_frame.py")]
    why_not = why_unproved("torch", "torch", torch.__version__, KNOWN_VERSIONS, files)
    tap_service.versions["torch"] = str(torch.__version__)
    Tap(why_not).install()


class Tap:
    """The calls of all modules. Each thread's `caller` says how its next one is made."""

    def __init__(self, why_no_layers: str | None) -> None:
        class Thread(threading.local):
            caller: Caller | None = staticmethod(self._call_model)
            """None inside a model's call, unless that is sampled."""

        self._is_proved = why_no_layers is None
        self._models, self._thread = Models(why_no_layers), Thread()
        self._plain: Callable[..., Any] = nn.Module.__call__
        self._outside: Caller = self._call_model

    def install(self) -> None:
        call = self._proved_call() if self._is_proved else self._cautious_call()
        nn.Module.__call__ = functools.wraps(self._plain)(call)

    def _proved_call(self) -> Callable[..., Any]:
        """A `__call__` that adds no frame to a module inside a model, and that Dynamo ignores."""
        plain, thread, frames = self._plain, self._thread, torch._C._dynamo.eval_frame
        is_dynamo_compiling = torch.compiler.is_dynamo_compiling
        dynamo_callback = frames.get_eval_frame_callback
        is_known = getattr(getattr(plain, "__code__", None), "co_names", None) == _PLAIN_NAMES

        def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return plain(self, *args, **kwargs)
            # Inside a compiled function, Dynamo would compile any function that is called here.
            if (caller := thread.caller) is not None and dynamo_callback() is None:
                return caller(self, args, kwargs)
            if is_known and self._compiled_call_impl is None:
                return self._call_impl(*args, **kwargs)
            return plain(self, *args, **kwargs)

        # As for PyTorch's own: otherwise all compiled models would share this code's few caches.
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(call.__code__, skip)
        return call

    def _cautious_call(self) -> Callable[..., Any]:
        """A `__call__` for an unproved build. It is removed if the program compiles anything."""
        plain, thread, plain_compile = self._plain, self._thread, torch.compile
        is_compiling = torch.compiler.is_compiling

        def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or thread.caller is None:
                return plain(self, *args, **kwargs)
            return thread.caller(self, args, kwargs)

        @functools.wraps(plain_compile)
        def compile_untapped(*arguments: Any, **keywords: Any) -> Any:
            if nn.Module.__call__ is call:
                nn.Module.__call__ = plain
                tell_launcher("the unproved PyTorch tap was removed at the first torch.compile")
            return plain_compile(*arguments, **keywords)

        torch.compile = compile_untapped
        return call

    def _call_model(self, module: nn.Module, arguments: tuple[Any, ...], keywords: Keywords) -> Any:
        """Call a module from outside any other's call, and record it."""
        thread = self._thread
        try:
            signature = self._models.by_id[id(module)].signatures[call_key(arguments, keywords)]

        except Exception as error:
            pass_on_interruption(error)
            signature = None
        try:
            thread.caller = None
            if signature and signature.quick_calls > 0 and not is_tracing():
                plain = functools.partial(self._plain, **keywords) if keywords else self._plain
                return signature.quick_call(plain, module, *arguments)
            if (prepared := self._prepare(module, arguments, keywords, signature)) is None:
                return self._plain(module, *arguments, **keywords)
            signature, detail = prepared
            if detail is not None and isinstance(sample := detail.sample, ModuleSample):
                thread.caller = sample.call
                return signature.call(sample.call, (module, arguments, keywords), None, detail)
            return signature.call(self._plain, (module, *arguments), keywords, detail)
        finally:
            thread.caller = self._outside

    def _prepare(
        self,
        module: nn.Module,
        arguments: tuple[Any, ...],
        keywords: Keywords,
        known: Signature | None,
    ) -> tuple[Signature, Detail | None] | None:
        """A call's signature, with any sample and device clock; None if it is no inference."""
        try:
            if is_tracing() or (model := self._models.find(module)) is None:
                return None
            signature = known or model.signature(module, arguments, keywords)
            if signature.budget.countdown <= 0 and model.follow_weights(module):
                signature = model.signature(module, arguments, keywords)
            return self._with_detail(module, model, signature)
        except Exception as error:
            tell_of_error("a call of a PyTorch module was not recorded", error)
            return None

    def _with_detail(
        self, module: nn.Module, model: TappedModule, signature: Signature
    ) -> tuple[Signature, Detail | None] | None:
        device = signature.device
        if device is not None and torch.cuda.is_current_stream_capturing():
            return None  # no work is done until the graph is replayed
        clock, sample = Stamps(device) if device else None, None
        if signature.budget.countdown <= 0:
            parts = module, model.tree, self._plain, self._thread, device, clock
            sample = signature.start_sample(ModuleSample, *parts)
        return signature, Detail(sample, clock) if sample or clock else None
