"""`InferenceSession`: one model behind onnxruntime's calling convention."""

import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import Any, Self

from ..errors import ConfigurationError, NetworkError, one_line
from ..pipe import ProfilingOptions
from ..pipe.cgroups import usable_cores
from ..pipe.model import now_ns
from .device_spec import BackendChoice
from .execution.working_memory import WorkingMemHandle
from .graph import Graph, TensorInfo
from .graph.metadata import ModelMetadata
from .importers import load_model
from .options import CreationOptions, NetworkProperties
from .passes import optimize
from .profiler import Profiler
from .runtime import Runtime
from .session_parts.io_binding import IOBinding
from .session_parts.options import RunOptions, SessionOptions
from .session_parts.profile_file import ProfileFile
from .session_parts.providers import Providers, backends_for, in_use, with_device, with_options
from .session_parts.values import OrtValue, unwrapped

log = logging.getLogger(__name__)

_DROPPED_WAIT_S = 1.0
"""How long garbage-collecting a session may block a thread. Closing goes on in the background."""


class InferenceSession:
    """A runtime with one network. `run` may be called from many threads.

    Callers run in parallel as far as there are cores for their `threads`; the rest take turns.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | Graph | Any,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Any = None,
        *,
        backends: Sequence[BackendChoice] | None = None,
        threads: int | None = None,
        profiling: ProfilingOptions | None = None,
        backend_options: Mapping[str, Mapping[str, Any]] | None = None,
        name: str | None = None,
    ) -> None:
        if isinstance(sess_options, str | list | tuple):
            raise ConfigurationError(
                "the second argument is onnxruntime's SessionOptions: "
                "give a list by keyword, as backends= or providers="
            )
        if threads is None:
            threads = getattr(sess_options, "intra_op_num_threads", None) or None
        self._model: Any = model
        self._sess_options = sess_options
        self._properties = NetworkProperties(name=name)
        self._options = options = CreationOptions(
            profiling=ProfilingOptions() if profiling is None else profiling,
            threads=threads,
            backend_options=backend_options or {},
        )
        chosen, graphs = with_options(providers, provider_options), [self._read_model()]
        self._background: tuple[int, ThreadPoolExecutor] | None = None
        self._profile_file: ProfileFile | None = None
        self.runtime = Runtime(
            replace(options, backend_options=with_device(chosen, options.backend_options))
        )
        self._finalizer = weakref.finalize(self, _close_dropped, self.runtime)
        # At exit the telemetry flushes itself, and a daemon thread may still be running.
        self._finalizer.atexit = False
        try:
            if getattr(sess_options, "enable_profiling", False):
                self._profile_file = ProfileFile(sess_options.profile_file_prefix)
                self.runtime.profiling_service.add_sink(self._profile_file)
            self._load(graphs.pop(), chosen, backends)
        except BaseException:
            self.close()
            raise

    def _read_model(self) -> Graph:
        model, options = self._model, self._sess_options
        graph = model if isinstance(model, Graph) else load_model(model, self._properties.name)
        self._metadata = graph.metadata
        return options._applied_to(graph) if isinstance(options, SessionOptions) else graph

    def _load(
        self,
        graph: Graph,
        providers: dict[str, dict[str, str]],
        backends: Sequence[BackendChoice] | None = None,
    ) -> None:
        """Make `graph` the session's network, on `backends` or else on the providers' own."""
        backends = backends_for(providers) if backends is None else backends
        optimized, threads = (
            optimize(graph, backends, self.runtime.device_spec),
            self._options.threads,
        )
        del graph  # weights that folding replaced can go before the packed ones come
        self.network_id = self.runtime.load_network(optimized, self._properties)
        network = self.runtime._network(self.network_id)
        self._providers = in_use(providers, network.backends)
        self.profiler: Profiler = network.profiler
        self._network, self._signature = weakref.ref(network), network.signature
        cores = usable_cores()
        more = (network.create_handle() for _ in range(1, cores // (threads or cores)))
        self._handles = [network.default_handle, *more]  # each takes memory only once it is used
        self._first_handle = network.default_handle
        self._round_robin = itertools.cycle(self._handles)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Run one inference and return the named outputs; for None, all in the model's order."""
        if not output_names and run_options is None:
            results = self._first_handle._repeat(input_feed)
            return self._run_all(input_feed, now_ns()) if results is None else results
        entry_ns = now_ns()
        names = [output_names] if isinstance(output_names, str) else output_names or ()
        positions = [self._signature.position(name, output=True) for name in names]
        results = self._run_all(input_feed, entry_ns, run_options)
        return [results[position] for position in positions] or results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: Any = None,
    ) -> list[OrtValue]:
        """`run`, from and to OrtValues."""
        feed = {name: unwrapped(value) for name, value in input_dict_ort_values.items()}
        return [OrtValue(result) for result in self.run(output_names, feed, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, and there call `callback(outputs, user_data, error)`.

        `error` is empty on success. After a failure `outputs` is.
        """

        def work(feed: Mapping[str, Any]) -> None:
            try:
                results, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, message = [], one_line(error)
            try:
                callback(results, user_data, message)
            except Exception:
                log.exception("the callback of run_async failed")

        if self._background is None or self._background[0] != os.getpid():
            self._background = os.getpid(), ThreadPoolExecutor(len(self._handles), "run_async")
        self._background[1].submit(copy_context().run, work, dict(input_feed))

    def io_binding(self) -> IOBinding:
        """An empty set of bound inputs and outputs, for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Run on the bound inputs. Outputs that were bound to memory are written there."""
        into = iobinding._destinations() or None
        iobinding._take(self._run_all(iobinding._inputs, now_ns(), run_options, into))

    def get_inputs(self) -> list[TensorInfo]:
        return list(self._signature.inputs)

    def get_outputs(self) -> list[TensorInfo]:
        return list(self._signature.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        """What the model file says about itself, with its `custom_metadata_map`."""
        return self._metadata

    def get_providers(self) -> list[str]:
        """The onnxruntime providers that the backends in use stand for."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._providers.items()}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Any = None
    ) -> None:
        """Load the model again for other providers. If that fails, the old ones stay in use.

        The session then has a new `network_id` and `profiler`.
        """
        chosen, old = with_options(providers, provider_options), self.network_id
        self.runtime._require_open()
        self.runtime.device_spec._reconfigure(with_device(chosen, self._options.backend_options))
        self._load(self._read_model(), chosen)
        self.runtime.unload_network(old)

    def get_session_options(self) -> Any:
        return self._sess_options or SessionOptions()

    def end_profiling(self) -> str:
        """Finish the file of `SessionOptions.enable_profiling` and give its name; "" for none."""
        if (file := self._profile_file) is None:
            return ""
        self.runtime.profiling_service.flush()
        file.close()
        return file.path

    def reset_all_variables(self) -> None:
        """Give a TFLite model's variables and recurrent states the values that they had at load."""
        self.runtime._network(self.network_id).plans.reset_variables()

    def close(self) -> None:
        """Unload the network and flush the telemetry. Garbage collection does this too."""
        self._finalizer.detach()
        self._model = None
        self.runtime.close()

    def _run_all(
        self,
        feed: Mapping[str, Any],
        entry_ns: int,
        run_options: Any = None,
        into: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        network, handle = self._network(), self._first_handle
        if network is None:
            raise NetworkError("the session is closed")
        if handle._is_busy():
            handle = self._other_handle()
        cancellation = run_options._cancellation if isinstance(run_options, RunOptions) else None
        return network.run(handle, feed, into, (), (), entry_ns, cancellation)

    def _other_handle(self) -> WorkingMemHandle:
        """An idle handle or, if all are busy, the next one round-robin."""
        return next((x for x in self._handles if not x._is_busy()), None) or next(self._round_robin)


def _close_dropped(runtime: Runtime) -> None:
    """Close a garbage-collected session's runtime on a thread of its own.

    The collector may call this on any thread, even one that holds a lock that closing needs.
    """
    closer = threading.Thread(target=runtime.close, name="closing a session", daemon=False)
    try:
        closer.start()
    except RuntimeError:  # the interpreter is exiting, or has no more threads
        runtime.close()
    else:
        closer.join(_DROPPED_WAIT_S)
