"""Wraps the methods that run an onnxruntime session."""

import functools
import inspect
import weakref
from collections.abc import Callable
from time import monotonic_ns
from types import ModuleType
from typing import Any

from ...pipe.model import now_ns
from ...pipe.service.recording.caller import current_span, this_thread
from ..injection.environment import tell_of_error
from ..injection.interruptions import pass_on_interruption
from ..injection.proofs import why_unproved
from ..injection.wrapping import Method, wrap_methods
from ..recording.calls import QUICK, Detail, Signature
from ..recording.tap_service import tap_service
from .run_profiling import ProfiledRun, RunProfiling, libraries
from .sessions import TappedSession, describe

KNOWN_VERSIONS = (1, 25), 1
_MANY_THREADS = -1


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


class Tap:
    """The sessions of this process. Nothing is stored in a session, so it copies as before."""

    def __init__(self, onnxruntime: ModuleType, why_no_layers: str | None) -> None:
        self._runtime, self._why_no_layers = f"onnxruntime {onnxruntime.__version__}", why_no_layers
        self._profiling = None if why_no_layers else RunProfiling(onnxruntime)
        self._sessions: dict[int, TappedSession] = {}
        self._options_users = weakref.WeakKeyDictionary[Any, int]()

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
                model = sessions[id(self)]
                branch = model.by_shapes
                for name in model.varying_inputs:
                    branch = branch[input_feed[name].shape]
                signature = branch[None]
            except Exception as error:
                pass_on_interruption(error)
                signature = None
            if signature is None or signature.quick_calls <= 0 or run_options is not None:
                return run_watched(signature, self, output_names, input_feed, run_options)
            # This is `Signature.quick_call`, without the frame that would cost 1 µs more.
            signature.quick_calls -= 1
            detail, start_ns = None, monotonic_ns()
            model.running += 1
            try:
                return plain(self, output_names, input_feed, run_options)
            except BaseException as error:
                detail = Detail(error_type=type(error).__name__)
                raise
            finally:
                model.running -= 1
                end_ns, span = monotonic_ns(), current_span() if model.is_traced else None
                model.queue += signature, start_ns, end_ns, this_thread.id, QUICK, span, detail

        def run_watched(
            known: Signature | None, session: Any, names: Any, feed: Any, options: Any
        ) -> Any:
            signature = known or self._signature(session, feed)
            detail, options = self._sample_if_due(signature, options)
            return signature.call(plain, (session, names, feed, options), None, detail)

        return run

    def wrap_other_run(self, plain: Method, feed: str) -> Method:
        """Wrap a method whose parameter of the name `feed` has its inputs."""
        names = list(inspect.signature(plain).parameters)[1:]

        def run(session: Any, *arguments: Any, **keywords: Any) -> Any:
            named = dict(zip(names, arguments, strict=False), **keywords)
            if len(named) < len(arguments) + len(keywords):  # the method will refuse these
                return plain(session, *arguments, **keywords)
            inputs = named.get(feed)
            if feed == "iobinding":
                bound = getattr(inputs, "_bound_inputs", {})
                inputs = {**bound, **getattr(inputs, "_numpy_obj_references", {})}
            signature = self._signature(session, inputs or {})
            detail, options = self._sample_if_due(signature, named.get("run_options"))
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
            claim(run_options, _MANY_THREADS)
            end = find_signature(self, input_feed).begin()

            def finished(results: Any, data: Any, error: str) -> Any:
                end("Fail" if error else None, None)
                return callback(results, data, error)

            try:
                return plain(self, output_names, input_feed, finished, user_data, run_options)
            except BaseException as error:
                end(type(error).__name__, None)
                raise

        find_signature, claim = self._signature, self._claim
        return run_async

    def _sample_if_due(self, signature: Signature, options: Any) -> tuple[Detail | None, Any]:
        """Begin a sample if one is due. Returns it, and the `RunOptions` for the call."""
        model, may_change = signature.model, options is None or self._claim(options, this_thread.id)
        if signature.budget.countdown > 0:
            return None, options
        if not may_change:
            model.why_none_yet = "the program's RunOptions are shared between threads"
            signature.budget.skip()
            return None, options
        assert isinstance(model, TappedSession)
        sample = signature.start_sample(ProfiledRun, self._profiling, model.nodes, options)
        return (Detail(sample), sample.options) if sample else (None, options)

    def _claim(self, options: Any, thread_id: int) -> bool:
        """Note that a thread uses the program's `RunOptions`. Returns whether no other ever has."""
        if self._profiling is None or type(options) is not self._profiling.options_type:
            return self._profiling is None
        if self._options_users.setdefault(options, thread_id) != thread_id:
            self._options_users[options] = _MANY_THREADS
        return self._options_users[options] == thread_id

    def _signature(self, session: Any, feed: Any) -> Signature:
        model = self._sessions.get(id(session)) or self._add(session, None, None)
        return model.signature(feed)

    def _add(self, session: Any, asked: Any, load_ns: int | None) -> TappedSession:
        """Record a session, which is a new model each time that its providers are set."""
        try:
            model = describe(session, asked, load_ns, self._runtime, self._why_no_layers)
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
        return model
