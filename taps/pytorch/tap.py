"""Stands in for `Module.__call__`, to time each model's calls and to sample its modules.

Hooks would be simpler. But they travel with a pickled or copied module, turn off the fast path of
`TransformerEncoder`, and break `torch.compile`'s graphs.
"""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic_ns
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...pipe.service.recording.caller import current_span, this_thread
from ..injection.environment import tell_launcher, tell_of_error
from ..injection.interruptions import pass_on_interruption
from ..injection.proofs import why_unproved
from ..recording.calls import QUICK, Detail, Signature
from ..recording.tap_service import tap_service
from .arguments import Keywords, call_key
from .cuda import Stamps
from .models import Models, TappedModule
from .sample import Caller, ModuleSample, Run, is_tracing

KNOWN_VERSIONS = (2, 7), 2
_PLAIN_NAMES = (
    ("_compiled_call_impl", "_call_impl"),
    (
        "torch", "_C", "_get_tracing_state", "_slow_forward", "forward", "_backward_hooks",
        "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks", "_global_backward_pre_hooks",
        "_global_backward_hooks", "_global_forward_hooks", "_global_forward_pre_hooks", "set",
    ),
)  # fmt: skip
"""What PyTorch's `__call__` and `_call_impl` read before `forward`, if ours can repeat them."""

_tracing_state = torch._C._get_tracing_state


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
        """A `__call__` that costs a module inside a model nothing, and that Dynamo ignores.

        PyTorch's takes two frames to reach the `forward` of a module without hooks. This makes the
        same checks in one, which more than pays for asking whether the thread is inside a model.
        """
        plain, thread, frames = self._plain, self._thread, torch._C._dynamo.eval_frame
        is_dynamo_compiling = torch.compiler.is_dynamo_compiling
        dynamo_callback = frames.get_eval_frame_callback
        shared = nn.modules.module
        known_impl = nn.Module._call_impl if _is_known(plain, nn.Module._call_impl) else None

        def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return plain(self, *args, **kwargs)
            try:
                own = self.__dict__
                has_more_to_do = (
                    type(self)._call_impl is not known_impl or "_call_impl" in own
                    or self._compiled_call_impl is not None or _tracing_state()
                    or own["_backward_hooks"] or own["_backward_pre_hooks"]
                    or own["_forward_hooks"] or own["_forward_pre_hooks"]
                    or shared._global_backward_hooks or shared._global_backward_pre_hooks
                    or shared._global_forward_hooks or shared._global_forward_pre_hooks
                )  # fmt: skip
            except KeyError:  # a proxy for another module
                has_more_to_do = True
            run = MethodType(plain, self) if has_more_to_do else self.forward
            # Inside a compiled function, Dynamo would compile any function that is called here.
            if (caller := thread.caller) is not None and dynamo_callback() is None:
                return caller(self, run, args, kwargs)
            if kwargs or len(args) != 1:
                return run(*args, **kwargs)
            return run(args[0])  # the interpreter makes such a call without recursing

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
            return thread.caller(self, MethodType(plain, self), args, kwargs)

        @functools.wraps(plain_compile)
        def compile_untapped(*arguments: Any, **keywords: Any) -> Any:
            if nn.Module.__call__ is call:
                nn.Module.__call__ = plain
                tell_launcher("the unproved PyTorch tap was removed at the first torch.compile")
            return plain_compile(*arguments, **keywords)

        torch.compile = compile_untapped
        return call

    def _call_model(
        self, module: nn.Module, run: Run, arguments: tuple[Any, ...], keywords: Keywords
    ) -> Any:
        """Call a module from outside any other's call, and record it."""
        try:
            model = self._models.by_id[id(module)]
            if not keywords and len(arguments) == 1 and type(x := arguments[0]) is Tensor:
                signature = model.signatures[x.shape, x.dtype, x.is_cpu or x.device]  # `call_key`
                is_simple = not _tracing_state()  # any other tracing gives no plain `Tensor`
            else:
                signature, is_simple = model.signatures[call_key(arguments, keywords)], False
        except Exception as error:
            pass_on_interruption(error)
            signature, is_simple = None, False
        if signature is None or not is_simple or signature.quick_calls <= 0:
            known = signature if is_simple or not is_tracing() else None
            return self._call_any(module, run, arguments, keywords, known)
        # This is `Signature.quick_call`, without the frame that would cost 1 µs more.
        signature.quick_calls -= 1
        thread, detail, start_ns = self._thread, None, monotonic_ns()
        model.running += 1
        thread.caller = None
        try:
            return run(x)
        except BaseException as error:
            detail = Detail(error_type=type(error).__name__)
            raise
        finally:
            model.running -= 1
            thread.caller = self._outside
            end_ns, span = monotonic_ns(), current_span() if model.is_traced else None
            model.queue += signature, start_ns, end_ns, this_thread.id, QUICK, span, detail

    def _call_any(
        self,
        module: nn.Module,
        run: Run,
        arguments: tuple[Any, ...],
        keywords: Keywords,
        known: Signature | None,
    ) -> Any:
        """Call a model with arguments of any kind, and take a sample if one is due.

        `known` is the call's signature, if it is an inference like an earlier one.
        """
        thread = self._thread
        try:
            thread.caller = None
            if known and known.quick_calls > 0:
                return known.quick_call(run, arguments, keywords)
            if known and known.budget.countdown > 0 and known.device is None:
                return known.call(run, arguments, keywords)
            if (prepared := self._prepare(module, arguments, keywords, known)) is None:
                return run(*arguments, **keywords)
            signature, detail = prepared
            if detail is not None and isinstance(sample := detail.sample, ModuleSample):
                thread.caller = sample.call
                return signature.call(sample.call, (module, run, arguments, keywords), None, detail)
            return signature.call(run, arguments, keywords, detail)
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
            parts = module, model.tree, self._thread, device, clock
            sample = signature.start_sample(ModuleSample, *parts)
        return signature, Detail(sample, clock) if sample or clock else None


def _is_known(call: object, call_impl: object) -> bool:
    """Whether PyTorch's way to a module's `forward` is the one that the tap repeats."""
    codes = (getattr(function, "__code__", None) for function in (call, call_impl))
    outer, inner = (getattr(code, "co_names", ()) for code in codes)
    return (outer, inner[: len(_PLAIN_NAMES[1])]) == _PLAIN_NAMES
