"""`InferenceSession`: one model behind onnxruntime's calling convention."""

import itertools
import logging
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ..errors import ConfigurationError, NetworkError
from ..pipe import ProfilingOptions
from ..pipe.model import now_ns
from .device_spec import BackendChoice
from .execution.working_memory import WorkingMemHandle
from .graph import Graph, TensorInfo
from .importers import load_model
from .options import CreationOptions, NetworkProperties
from .passes import optimize
from .profiler import Profiler
from .runtime import Runtime

_DROPPED_WAIT_S = 1.0
"""How long garbage-collecting a session may block a thread. Closing goes on in the background."""

log = logging.getLogger(__name__)

_PROVIDERS = {
    **dict.fromkeys(("CPU", "Dnnl", "OpenVINO", "Xnnpack", "ACL", "ArmNN"), ("CpuAcc", "CpuRef")),
    **dict.fromkeys(("CUDA", "Tensorrt", "ROCM", "MIGraphX", "Dml"), ("GpuAcc",)),
}


class InferenceSession:
    """A runtime with one network. `run` may be called from many threads.

    Callers run in parallel as far as there are cores for their `threads`; the rest take turns.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | Graph | Any,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Any]] | None = None,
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
        properties = NetworkProperties(name=name)
        if threads is None:
            threads = getattr(sess_options, "intra_op_num_threads", None) or None
        if backends is None and providers:
            backends = _backends_for(providers)
        options = CreationOptions(
            profiling=ProfilingOptions() if profiling is None else profiling,
            threads=threads,
            backend_options=backend_options or {},
        )
        graph = model if isinstance(model, Graph) else load_model(model, name)
        self.runtime = Runtime(options)
        self._finalizer = weakref.finalize(self, _close_dropped, self.runtime)
        # At exit the telemetry flushes itself, and a daemon thread may still be running.
        self._finalizer.atexit = False
        try:
            optimized = optimize(graph, backends, self.runtime.device_spec)
            del graph  # weights that folding replaced can go before the packed ones come
            self.network_id = self.runtime.load_network(optimized, properties)
        except BaseException:
            self.close()
            raise
        network = self.runtime._network(self.network_id)
        self.profiler: Profiler = network.profiler
        self._network, self._signature = weakref.ref(network), network.signature
        cores = len(os.sched_getaffinity(0))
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
        if not output_names:
            results = self._first_handle._repeat(input_feed)
            return self._run_all(input_feed, now_ns()) if results is None else results
        entry_ns = now_ns()
        names = [output_names] if isinstance(output_names, str) else output_names
        positions = [self._signature.position(name, output=True) for name in names]
        results = self._run_all(input_feed, entry_ns)
        return [results[position] for position in positions]

    def get_inputs(self) -> list[TensorInfo]:
        return list(self._signature.inputs)

    def get_outputs(self) -> list[TensorInfo]:
        return list(self._signature.outputs)

    def close(self) -> None:
        """Unload the network and flush the telemetry. Garbage collection does this too."""
        self._finalizer.detach()
        self.runtime.close()

    def _run_all(self, input_feed: Mapping[str, Any], entry_ns: int) -> list[Any]:
        network, handle = self._network(), self._first_handle
        if network is None:
            raise NetworkError("the session is closed")
        if handle._is_busy():
            handle = self._other_handle()
        return network.run(handle, input_feed, None, (), (), entry_ns)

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


def _backends_for(providers: Sequence[str | tuple[str, Any]]) -> list[str]:
    """Map onnxruntime's providers to backends. As there, the CPU is always the fallback."""
    backends: list[str] = []
    for provider in [providers] if isinstance(providers, str) else providers:
        name = provider if isinstance(provider, str) else provider[0]
        found = _PROVIDERS.get(name.removesuffix("ExecutionProvider"), ())
        if not found:
            log.warning("no backend stands for the provider %r, so it is passed over", name)
        backends += found
    return [*backends, *_PROVIDERS["CPU"]]
