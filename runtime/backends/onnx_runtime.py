"""OnnxRuntime: hands whole subgraphs to onnxruntime, each as one PreCompiled layer."""

import os
import re
import sys
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ...errors import one_line
from ..graph import Dim, Graph, Layer, PreCompiledLayer, Tensor, Tensors, onnx_protos
from ..graph.onnx_inference import LARGEST_OPERAND
from ..graph.shape_inference import UNKNOWN
from ..graph.variables import CELL_CLIP
from .interface import Backend, WorkloadFactory
from .layerwise import LayerwiseFactory, Workload


@cache
def _onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read as the library loads
    present = sys.modules.get("onnxruntime")
    stand_ins = _take_modules() if present and present.__name__ != "onnxruntime" else {}
    try:
        import onnxruntime
    finally:
        if stand_ins:  # the program is to go on getting `layertap.runtime.ort`
            _take_modules()
            sys.modules.update(stand_ins)
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _take_modules() -> dict[str, ModuleType]:
    """Remove from `sys.modules` all that goes by onnxruntime's name."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] == "onnxruntime"]
    return {name: sys.modules.pop(name) for name in names}


class OnnxRuntime(Backend):
    """A fallback backend that runs layers on onnxruntime, `com.microsoft` operators included."""

    name = "OnnxRuntime"
    needs_static_shapes = False
    compiles_subgraphs = _takes_symbols = True

    def unavailable(self) -> str | None:
        if sys.modules.get("onnxruntime", True) is None or not PathFinder.find_spec("onnxruntime"):
            return "onnxruntime is not installed; it comes with the extra `onnxruntime`"
        return None

    def describe(self) -> str:
        return f"onnxruntime {_onnxruntime().__version__}, on the processor"

    def decline(self, layer: Layer, tensors: Tensors) -> str | None:
        """Try to load the layer as a model: only onnxruntime knows which kernels it has."""
        if CELL_CLIP in layer.attributes:
            return "it cannot bound an LSTM's cell"
        if any(tensors[name].dtype is None and not tensors[name].onnx_type for name in layer.reads):
            known = (layer.domain, layer.op) in _operators()
            return None if known else "no such operator"
        typed = {
            n: Tensor(None, tensors[n].dtype, None, False, tensors[n].onnx_type)
            for n in layer.reads
        }
        names = {n: str(i) for i, n in enumerate(dict.fromkeys((*layer.reads, *layer.writes)))}
        if not layer.captures:  # so that like layers give the same bytes, and are tried only once
            typed = {names[name]: tensor for name, tensor in typed.items()}
            layer = layer.clone(
                name="layer",
                inputs=tuple(names.get(name, "") for name in layer.inputs),
                outputs=tuple(names.get(name, "") for name in layer.outputs),
            )
        return _load_error(
            onnx_protos.model_of([layer], typed, layer.writes, typed).SerializeToString()
        )

    def _infer(self, layer: Layer, tensors: Tensors) -> Tensors | None:
        """Load the layer as a model, and ask onnxruntime what its outputs will be."""
        given = {name: tensors[name] for name in layer.reads}
        fed = [name for name, x in given.items() if x.value is None or x.size > LARGEST_OPERAND]
        try:
            model = onnx_protos.model_of([layer], fed, layer.writes, given)
            outputs = _session(model.SerializeToString(), threads=1).get_outputs()
        except Exception:  # `decline` will give the reason
            return None
        symbols = {size for tensor in given.values() for size in tensor.shape or ()}
        return {output.name: _tensor_of(output, symbols) for output in outputs}

    def compile_subgraph(self, subgraph: Graph) -> "_Compiled":
        return _Compiled(subgraph, self.settings.threads)

    def create_workload_factory(self, network_id: int) -> WorkloadFactory:
        return _Factory()


def _tensor_of(output: Any, symbols: set[Dim]) -> Tensor:
    """An output as onnxruntime describes it. It has no sizes for a scalar or an unknown rank."""
    if not (element := re.fullmatch(r"tensor\((\w+)\)", output.type)):
        return UNKNOWN
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(element[1].upper()))
    shape = tuple(n if isinstance(n, int) or n in symbols else None for n in output.shape)
    return Tensor(shape or None, np.dtype(dtype))


@cache
def _operators() -> set[tuple[str, str]]:
    schemas = _onnxruntime().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return {(schema.domain, schema.name) for schema in schemas}


@lru_cache(maxsize=256)
def _load_error(model: bytes) -> str | None:
    """onnxruntime's error on loading a serialised model; None if it loads."""
    try:
        _session(model, threads=1)
    except Exception as error:
        return one_line(error).rpartition(" : ")[2]
    return None


def _session(model: bytes, threads: int | None) -> Any:
    options = _onnxruntime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 4
    # Its idle threads would otherwise spin on the cores that the next backend needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return _onnxruntime().InferenceSession(model, options, ["CPUExecutionProvider"])


class _Compiled:
    """Runs a subgraph, with a session for each run of layers in one opset (usually just one).

    A session is made on the first run if an input's type is known only then.
    """

    def __init__(self, subgraph: Graph, threads: int | None) -> None:
        self._graph, self._threads = subgraph, threads
        self._types = {name: Tensor.constant(x) for name, x in subgraph.constants.items()}
        self._types |= {
            x.name: Tensor(None, x.dtype, onnx_type=x.onnx_type) for x in subgraph.inputs
        }
        self._opset_groups = _opset_groups(subgraph.layers)
        self._sessions: dict[int, tuple[Any, list[str], list[str]]] = {}
        if all(info.dtype is not None or info.onnx_type for info in subgraph.inputs):
            self._prepare(0, {})

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        values = {info.name: x for info, x in zip(self._graph.inputs, inputs, strict=True)}
        for index in range(len(self._opset_groups)):
            session, reads, writes = self._sessions.get(index) or self._prepare(index, values)
            results = session.run(None, {name: values[name] for name in reads}) if writes else []
            values.update(zip(writes, results, strict=True))
        return tuple(values[info.name] for info in self._graph.outputs)

    def _prepare(self, index: int, values: dict[str, Any]) -> tuple[Any, list[str], list[str]]:
        layers, later = self._opset_groups[index], self._opset_groups[index + 1 :]
        seen = {n: Tensor(None, x.dtype) for n, x in values.items() if isinstance(x, np.ndarray)}
        made = [name for layer in layers for name in layer.writes]
        read = dict.fromkeys(name for layer in layers for name in layer.reads)
        needed = {name for group in later for layer in group for name in layer.reads}
        needed.update(info.name for info in self._graph.outputs)
        reads = list(read.keys() - made - self._graph.constants.keys())
        writes = [name for name in made if name in needed]
        model = onnx_protos.model_of(layers, reads, writes, self._types | seen)
        session = _session(model.SerializeToString(), self._threads) if writes else None
        self._sessions[index] = session, reads, writes
        return self._sessions[index]


def _opset_groups(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Split the layers into consecutive groups that each need one version of every domain."""
    groups: list[list[Layer]] = [[]]
    versions: dict[str, int] = {}
    for layer in layers:
        if versions.setdefault(layer.domain, layer.version) != layer.version:
            groups.append([])
            versions = {layer.domain: layer.version}
        groups[-1].append(layer)
    return groups


class _Factory(LayerwiseFactory):
    def create_workload(self, layer: Layer, tensors: Tensors) -> Workload:
        assert isinstance(layer, PreCompiledLayer)  # this backend is given no other kind
        compiled: _Compiled = layer.pre_compiled_object
        return compiled
