"""Wraps the methods that run an onnxruntime session."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from ...pipe.model import Fallback, Shape, now_ns
from ...pipe.tokens import CACHE, token_facts
from ..injection.environment import tell_of_error
from ..injection.proofs import why_unproved
from ..injection.wrapping import Method, wrap_methods
from ..recording.calls import Detail, Signature, TappedModel
from ..recording.tap_service import tap_service
from .nodes import CPU_PROVIDER, NodeReader, backend_name
from .run_profiling import ProfiledRun, RunProfiling, libraries

KNOWN_VERSIONS = (1, 25), 1
ENQUEUEING_PROVIDERS = frozenset(
    ("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX", "CANN", "WebGpu", "Dml")
)
"""Their nodes return before the work is done, so the profile has only the time to enqueue it."""
_SESSION_OPTIONS = (
    "intra_op_num_threads", "inter_op_num_threads", "execution_mode", "graph_optimization_level",
)  # fmt: skip
_shape_of = attrgetter("shape")


def attach(onnxruntime: ModuleType) -> None:
    """Tap every session of this process, including those that exist already."""
    version, files = onnxruntime.__version__, libraries(onnxruntime)
    why_not = why_unproved("onnxruntime", "onnxruntime", version, KNOWN_VERSIONS, files)
    tap_service.versions["onnxruntime"] = version
    tap = Tap(onnxruntime, why_not)
    wrappers: dict[str, Callable[[Method], Method]] = {
        "_create_inference_session": tap.wrap_load,
        "run": tap.wrap_run,
        "run_with_ort_values": functools.partial(tap.wrap_other_run, feed="input_dict_ort_values"),
        "run_with_iobinding": functools.partial(tap.wrap_other_run, feed="iobinding"),
        "run_with_ortvaluevector": functools.partial(tap.wrap_other_run, feed=""),
        "run_async": tap.wrap_run_async,
    }
    wrap_methods(onnxruntime.InferenceSession, wrappers)


class TappedSession(TappedModel):
    """A session, with what its samples need."""

    nodes: NodeReader


class Tap:
    """The sessions of this process. Nothing is stored in a session, so it copies as before."""

    def __init__(self, onnxruntime: ModuleType, why_no_layers: str | None) -> None:
        self._version, self._why_no_layers = onnxruntime.__version__, why_no_layers
        self._profiling = None if why_no_layers else RunProfiling(onnxruntime)
        self._sessions: dict[int, TappedSession] = {}

    def wrap_load(self, plain: Method) -> Method:
        def load(session: Any, providers: Any, *arguments: Any, **keywords: Any) -> Any:
            start_ns = now_ns()
            result = plain(session, providers, *arguments, **keywords)
            self._add(session, providers, now_ns() - start_ns)
            return result

        return load

    def wrap_run(self, plain: Method) -> Method:
        sessions = self._sessions

        def run(self: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            try:
                key = *input_feed, *map(_shape_of, input_feed.values())
                signature = sessions[id(self)].signatures.get(key)
            except (AttributeError, KeyError, TypeError):
                signature = None
            signature = signature or find_signature(self, input_feed)
            if signature.budget.countdown > 0:
                return signature.call(plain, (self, output_names, input_feed, run_options))
            detail, run_options = sample_if_allowed(signature, run_options)
            return signature.call(plain, (self, output_names, input_feed, run_options), {}, detail)

        find_signature, sample_if_allowed = self._signature, self._sample
        return run

    def wrap_other_run(self, plain: Method, feed: str) -> Method:
        """Wrap a method whose parameter of the name `feed` has its inputs."""
        names = list(inspect.signature(plain).parameters)[1:]

        def run(session: Any, *arguments: Any, **keywords: Any) -> Any:
            named = dict(zip(names, arguments, strict=False), **keywords)
            if len(named) < len(arguments) + len(keywords):  # the method will refuse these
                return plain(session, *arguments, **keywords)
            inputs, detail = named.get(feed), None
            if feed == "iobinding":
                bound = getattr(inputs, "_bound_inputs", {})
                inputs = {**bound, **getattr(inputs, "_numpy_obj_references", {})}
            signature = self._signature(session, inputs or {})
            if signature.budget.countdown <= 0:
                detail, options = self._sample(signature, named.get("run_options"))
                named |= {"run_options": options} if detail else {}
            return signature.call(plain, (session,), named, detail)

        return run

    def wrap_run_async(self, plain: Method) -> Method:
        def run_async(
            self: Any, output_names: Any, input_feed: Any, callback: Any, user_data: Any,
            run_options: Any = None,
        ) -> Any:  # fmt: skip
            if not callable(callback):
                return plain(self, output_names, input_feed, callback, user_data, run_options)
            end = find_signature(self, input_feed).begin()

            def finished(results: Any, data: Any, error: str) -> Any:
                end("Fail" if error else None, None)
                return callback(results, data, error)

            try:
                return plain(self, output_names, input_feed, finished, user_data, run_options)
            except BaseException as error:
                end(type(error).__name__, None)
                raise

        find_signature = self._signature
        return run_async

    def _sample(self, signature: Signature, options: Any) -> tuple[Detail | None, Any]:
        """Begin a sample if one may be taken. Returns it, and the `RunOptions` for the call."""
        model = signature.model
        if options is not None:  # other threads may share them, so they cannot be changed
            model.why_none_yet = "the program passes RunOptions of its own"
            signature.budget.skip()
            return None, options
        assert isinstance(model, TappedSession)
        sample = signature.start_sample(ProfiledRun, self._profiling, model.nodes)
        return (Detail(sample), sample.options) if sample else (None, None)

    def _signature(self, session: Any, feed: Any) -> Signature:
        """The signature of a call, for inputs of any kind."""
        model = self._sessions.get(id(session)) or self._add(session, None, None)
        try:
            shapes = {str(name): _shape(value) for name, value in feed.items()}
            key = *shapes, *shapes.values()
            if signature := model.signatures.get(key):
                return signature
            inputs, facts = tuple(sorted(shapes.items())), {}
            if cache := shapes.get(f"{CACHE}.0.key"):
                facts = token_facts(inputs, cache[-2])
            return model.add_signature(key, inputs, tuple(map(bool, facts.values())), facts)
        except Exception:  # the session will say what is wrong with them
            return model.unknown

    def _add(self, session: Any, asked: Any, load_ns: int | None) -> TappedSession:
        """Record a session, which is a new model each time that its providers are set."""
        try:
            model = self._describe(session, asked, load_ns)
            if (earlier := self._sessions.get(id(session))) is not None:
                earlier.unload()
            else:
                weakref.finalize(session, self._sessions.pop, id(session), None).atexit = False
            source = session._model_path or len(session._model_bytes or b"")
            tap_service.add(model, session, source)
            self._sessions[id(session)] = model
        except Exception as error:
            tell_of_error("an onnxruntime session was not recorded", error)
            model = TappedSession("", {})  # no service reads it
            model.nodes = NodeReader()
        return model

    def _describe(self, session: Any, asked: Any, load_ns: int | None) -> TappedSession:
        path, providers = session._model_path, session.get_providers()
        options, backends = session.get_session_options(), list(map(backend_name, providers))
        settings = {"runtime": f"onnxruntime {self._version}", "providers": ",".join(backends)}
        for name in _SESSION_OPTIONS:
            settings[name] = getattr(value := getattr(options, name), "name", value)
        why_not = self._why_no_layers
        if devices := ENQUEUEING_PROVIDERS.intersection(backends):
            why_not = f"on {min(devices)}, onnxruntime times only the enqueueing of a node"
        if options.enable_profiling:
            why_not = "the program has turned on the session's own profiling"
        model = TappedSession(
            Path(path).stem if path else session.get_modelmeta().graph_name or "model",
            settings,
            declared={each.name: each.shape for each in session.get_inputs()},
            load_ns=load_ns,
            why_no_layers=why_not,
        )
        model.nodes = NodeReader(list(_fallbacks(asked, providers)))
        return model


def _fallbacks(asked: Any, providers: list[str]) -> Iterator[Fallback]:
    """Why a node that runs on the CPU is not on each provider that the program preferred."""
    for provider in asked or providers:
        name = provider if isinstance(provider, str) else provider[0]
        if name == CPU_PROVIDER:
            return
        if name not in providers:
            yield Fallback(backend_name(name), "it is not in this build, or failed to start")
        elif name != "AzureExecutionProvider":  # it is in every list, and takes no ordinary node
            yield Fallback(backend_name(name), "onnxruntime left it to the CPU provider")


def _shape(value: Any) -> Shape:
    """The shape of an array, an `OrtValue` or nested lists. Anything else counts as a scalar."""
    if isinstance(value, list | tuple):
        return (len(value), *(_shape(value[0]) if value else ()))
    if isinstance(value, Mapping) or not hasattr(value, "shape"):
        return ()
    if callable(value.shape):
        return tuple(value.shape()) if value.is_tensor() else ()
    return tuple(map(int, value.shape))
