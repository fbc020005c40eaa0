"""Wraps the methods that compile and run an OpenVINO model."""

import os
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ...pipe.model import now_ns
from ..injection.environment import tell_launcher, tell_of_error
from ..injection.proofs import why_unproved
from ..injection.wrapping import Method, wrap_methods
from ..recording.tap_service import tap_service
from .collector import Collector
from .models import NO_EXPECTATION, AsyncCall, TappedCompiledModel
from .quick_infer import with_quick_calls

KNOWN_VERSIONS = (2026, 4), 2026
_HANDLE, _CALLS = "_layertap_model", "_layertap_calls"
"""Attributes of OpenVINO's objects, none of which can be copied or pickled."""


def attach(openvino: ModuleType) -> None:
    """Tap every compiled model of this process."""
    version = openvino.__version__.partition("-")[0]
    files = Path(openvino.__path__[0]).glob("libs/*cpu_plugin*")
    why_not = why_unproved("openvino", "openvino", version, KNOWN_VERSIONS, files)
    tap_service.versions["openvino"] = version
    collector = None
    try:
        collector = None if why_not else Collector()
    except Exception as error:
        why_not = str(error)
        tell_launcher(f"only whole calls were timed: {why_not}")
    Tap(openvino, version, collector, why_not).install()


class _Handle:
    """Shared by a compiled model and its requests. The model is unloaded when all are gone."""

    __slots__ = ("__weakref__", "expected", "model")

    def __init__(self, model: TappedCompiledModel) -> None:
        self.model, self.expected = model, NO_EXPECTATION


class Tap:
    """The compiled models of this process."""

    def __init__(
        self, openvino: ModuleType, version: str, collector: Collector | None, why_not: str | None
    ) -> None:
        self._openvino, self._runtime = openvino, f"openvino {version}"
        self._collector, self._why_no_layers = collector, why_not
        self._paths: dict[int, str] = {}
        """Of the models that were read, by their `id`."""

    def install(self) -> None:
        openvino = self._openvino
        loaders = dict.fromkeys(("compile_model", "import_model"), self._compile)
        wrap_methods(openvino.Core, {"read_model": self._read, **loaders})
        wrap_methods(openvino.CompiledModel, {"create_infer_request": self._pass_on})
        wrap_methods(openvino.InferRequest, {
            "infer": self._infer, "start_async": self._start_request, "wait": self._wait,
            "wait_for": self._wait, "get_compiled_model": self._pass_on,
        })  # fmt: skip
        wrap_methods(openvino.AsyncInferQueue, {
            "__init__": self._make_queue, "__getitem__": self._pass_on,
            "start_async": self._start_in_queue, "wait_all": self._wait,
        })  # fmt: skip

    def _read(self, plain: Method) -> Method:
        def read(core: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
            result = plain(core, model, *arguments, **keywords)
            if isinstance(model, str | os.PathLike):
                self._paths[id(result)] = str(model)
                weakref.finalize(result, self._paths.pop, id(result), None).atexit = False
            return result

        return read

    def _compile(self, plain: Method) -> Method:
        def compile_model(core: Any, *arguments: Any, **keywords: Any) -> Any:
            start_ns = now_ns()
            compiled = plain(core, *arguments, **keywords)
            source = arguments[0] if arguments else keywords.get("model")
            path = str(source) if isinstance(source, str | os.PathLike) else None
            self._add(compiled, path or self._paths.get(id(source)), now_ns() - start_ns)
            return compiled

        return compile_model

    def _pass_on(self, plain: Method) -> Method:
        """Wrap a method whose result belongs to the same model as its object."""

        def method(source: Any, *arguments: Any, **keywords: Any) -> Any:
            result = plain(source, *arguments, **keywords)
            if handle := vars(source).get(_HANDLE):
                setattr(result, _HANDLE, handle)
            return result

        return method

    def _make_queue(self, plain: Method) -> Method:
        def make(queue: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
            plain(queue, model, *arguments, **keywords)
            setattr(queue, _HANDLE, getattr(model, _HANDLE, None))

        return make

    def _infer(self, plain: Method) -> Method:
        def infer(request: Any, inputs: Any = None, *arguments: Any, **keywords: Any) -> Any:
            handle = getattr(request, _HANDLE, None) or self._handle_of(request, lambda: request)
            model, given = handle.model, (request, inputs, *arguments)
            signature = None if model.started else model.known_signature(inputs)
            if signature is not None and signature.quick_calls > 0:
                return signature.quick_call(plain, given, keywords)
            model.poll()  # this request's latency is about to be replaced
            signature = signature or model.signature(lambda: request, inputs)
            handle.expected = model.expectation(signature, inputs)
            return signature.call(plain, given, keywords, model.sample(signature))

        return with_quick_calls(infer, plain, self._openvino.InferRequest)

    def _start_request(self, plain: Method) -> Method:
        def start_async(request: Any, inputs: Any = None, *arguments: Any, **keywords: Any) -> None:
            start = partial(plain, request, inputs, *arguments, **keywords)
            self._start(start, request, None, lambda request: request, inputs)

        return start_async

    def _start_in_queue(self, plain: Method) -> Method:
        request_at = self._openvino.AsyncInferQueue.__base__.__getitem__

        def start_async(queue: Any, inputs: Any = None, *arguments: Any, **keywords: Any) -> None:
            slot = queue.get_idle_request_id()  # `plain` would wait here too
            start = partial(plain, queue, inputs, *arguments, **keywords)
            self._start(start, queue, slot, lambda queue: request_at(queue, slot), inputs)

        return start_async

    def _start(
        self, start: Method, owner: Any, slot: int | None, request_of: Method, inputs: Any
    ) -> None:
        """Start an asynchronous call of a request, or of one slot of a queue."""
        request = partial(request_of, owner)
        handle, calls = self._handle_of(owner, request), vars(owner).setdefault(_CALLS, {})
        model, handle.expected = handle.model, NO_EXPECTATION
        if earlier := calls.get(slot):
            model.finish(earlier, None, only_if_ended=True)
        signature = model.signature(request, inputs)
        end = signature.begin(model.sample(signature))
        try:
            start()
        except BaseException as error:
            end(type(error).__name__, None)
            raise
        calls[slot] = AsyncCall(weakref.ref(owner), lambda x: request_of(x).latency, end)
        model.started.add(calls[slot])

    def _wait(self, plain: Method) -> Method:
        def wait(owner: Any, *arguments: Any, **keywords: Any) -> Any:
            error_type = None
            try:
                return plain(owner, *arguments, **keywords)
            except Exception as error:
                error_type = type(error).__name__
                raise
            finally:
                for slot, call in tuple(vars(owner).get(_CALLS, {}).items()):
                    failure = error_type if slot is None else None  # a queue does not say which
                    vars(owner)[_HANDLE].model.finish(call, failure, only_if_ended=not failure)

        return wait

    def _handle_of(self, owner: Any, request: Callable[[], Any]) -> _Handle:
        """The handle of a request or a queue. A model that was compiled unseen is recorded now."""
        handle: _Handle | None = vars(owner).get(_HANDLE)
        if handle is None:
            handle = vars(owner)[_HANDLE] = self._add(request().get_compiled_model(), None, None)
        return handle

    def _add(self, compiled: Any, path: str | None, load_ns: int | None) -> _Handle:
        model = TappedCompiledModel("model", self._runtime, load_ns)
        handle = _Handle(model)
        try:
            model.name = Path(path).stem if path else str(compiled.get_property("NETWORK_NAME"))
            model.describe(compiled, self._collector, self._why_no_layers)
        except Exception as error:
            model.why_no_layers = "the compiled model could not be read"
            tell_of_error(f"only whole calls of {model.name} were timed", error)
        tap_service.add(model, handle, path or len(getattr(compiled, "inputs", ())))
        if hasattr(compiled, "__dict__"):
            vars(compiled)[_HANDLE] = handle
        return handle
