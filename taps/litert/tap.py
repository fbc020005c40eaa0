"""Wraps the methods that load and run a LiteRT model."""

import inspect
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ...pipe.model import Shape, now_ns
from ..injection.environment import tell_launcher, tell_of_error
from ..injection.interruptions import pass_on_interruption
from ..injection.proofs import why_unproved
from ..injection.wrapping import Method, wrap_methods
from ..recording.calls import Detail, Signature, TappedModel
from ..recording.fingerprint import fingerprint
from ..recording.tap_service import tap_service
from .kernels import KernelRows, KernelSample
from .profiler import KernelProfiler, native_parts

PACKAGE = "ai_edge_litert"
KNOWN_VERSIONS = (1, 0), 2


def attach(module: ModuleType) -> None:
    """Tap the interpreters or the compiled models of one of LiteRT's modules."""
    name = module.__name__.partition(".")[0]
    package = sys.modules[name]
    version = getattr(package, "__version__", "")
    tap_service.versions[name] = version
    if hasattr(module, "CompiledModel"):
        CompiledModelTap(f"{name} {version}").install(module.CompiledModel)
        return
    why_not: str | None = f"timing layers needs {PACKAGE}, and this is {name}"
    if name == PACKAGE:
        files = Path(package.__path__[0]).glob("*pywrap_litert*.so")
        why_not = why_unproved("litert", module.__name__, version, KNOWN_VERSIONS, files)
    if why_not is None:
        try:
            native_parts()
        except Exception as error:
            tell_launcher(f"only whole calls were timed: {(why_not := str(error))}")
    InterpreterTap(f"{name} {version}".strip(), why_not).install(module)


class TappedInterpreter(TappedModel):
    """An interpreter, with what its samples need."""

    def __init__(self, name: str, settings: Mapping[str, object], **options: Any) -> None:
        super().__init__(name, settings, **options)
        self.profiler: KernelProfiler | None = None
        self.rows: dict[int, KernelRows] = {}
        """By the number of their subgraph."""
        self.file_shapes: list[Shape] = []

    def sample(self, signature: Signature, interpreter: Any, subgraph: int) -> Detail | None:
        sample = signature.start_sample(self._start_sample, signature, interpreter, subgraph)
        return Detail(sample) if sample else None

    def _start_sample(
        self, signature: Signature, interpreter: Any, subgraph: int
    ) -> KernelSample | None:
        if self.profiler is None:
            return None
        rows = self.rows.setdefault(subgraph, KernelRows(subgraph))
        rows.was_resized |= sorted(shape for _, shape in signature.inputs) != self.file_shapes
        return KernelSample(self.profiler, interpreter, rows)


class InterpreterTap:
    """The interpreters of this process, by their `id`."""

    def __init__(self, runtime: str, why_no_layers: str | None) -> None:
        self._runtime, self._why_no_layers = runtime, why_no_layers
        self._models: dict[int, TappedInterpreter] = {}

    def install(self, module: ModuleType) -> None:
        wrap_methods(
            module.Interpreter,
            {"__init__": self._load, "invoke": self._invoke, "resize_tensor_input": self._resize},
        )
        wrap_methods(getattr(module, "SignatureRunner", None), {"__call__": self._run_signature})

    def _load(self, plain: Method) -> Method:
        parameters = list(inspect.signature(plain).parameters)[1:]

        def load(interpreter: Any, *arguments: Any, **keywords: Any) -> None:
            start_ns = now_ns()
            plain(interpreter, *arguments, **keywords)
            given = dict(zip(parameters, arguments, strict=False), **keywords)
            self._add(interpreter, given, now_ns() - start_ns)

        return load

    def _resize(self, plain: Method) -> Method:
        def resize(interpreter: Any, *arguments: Any, **keywords: Any) -> Any:
            if model := self._models.get(id(interpreter)):
                model.signatures.pop(None, None)
            return plain(interpreter, *arguments, **keywords)

        return resize

    def _invoke(self, plain: Method) -> Method:
        models, find_signature = self._models, self._signature

        def invoke(self: Any) -> Any:
            try:
                signature = models[id(self)].signatures[None]
            except KeyError:
                signature = find_signature(self)
            if signature.quick_calls > 0:
                return signature.quick_call(plain, (self,), None)
            if signature.budget.countdown > 0:
                return signature.call(plain, (self,))
            model: Any = signature.model
            return signature.call(plain, (self,), {}, model.sample(signature, self, 0))

        return invoke

    def _signature(self, interpreter: Any) -> Signature:
        """The signature of an interpreter's present inputs. It stays under None until a resize."""
        model = self._models.get(id(interpreter)) or self._add(interpreter, None, None)
        try:
            details = interpreter.get_input_details()
            inputs = tuple((x["name"], tuple(x["shape"].tolist())) for x in details)
            signature = model.signatures.get(inputs) or model.add_signature(inputs, inputs)
        except Exception as error:  # the interpreter will say what is wrong
            pass_on_interruption(error)
            return model.unknown
        model.signatures[None] = signature
        return signature

    def _run_signature(self, plain: Method) -> Method:
        def run(runner: Any, /, **inputs: Any) -> Any:
            try:
                owner, subgraph = runner._interpreter, runner._subgraph_index
                model = self._models.get(id(owner)) or self._add(owner, None, None)
                shapes = tuple(sorted((name, tuple(x.shape)) for name, x in inputs.items()))
                key = subgraph, shapes
                signature = model.signatures.get(key) or model.add_signature(key, shapes, subgraph)
                model.signatures.pop(None, None)  # the runner may resize the inputs of `invoke`
            except Exception as error:
                pass_on_interruption(error)
                signature = None
            if signature is None:
                return plain(runner, **inputs)
            detail = None
            if signature.budget.countdown <= 0:
                detail = model.sample(signature, owner, subgraph)
            return signature.call(plain, (runner,), inputs, detail)

        return run

    def _add(
        self, interpreter: Any, given: Mapping[str, Any] | None, load_ns: int | None
    ) -> TappedInterpreter:
        """Record an interpreter. `given` has its constructor's arguments, if they were seen."""
        path, why_not = (given or {}).get("model_path"), self._why_no_layers or _why_not(given)
        settings = {"runtime": self._runtime, "num_threads": (given or {}).get("num_threads")}
        model = TappedInterpreter("", settings, load_ns=load_ns, why_no_layers=why_not)
        try:
            model.name = Path(path).stem if path else "model"
            details = interpreter.get_input_details()
            model.file_shapes = sorted(tuple(each["shape"].tolist()) for each in details)
            content = getattr(interpreter, "_model_content", b"")
            model.file_hash = fingerprint(path or content) if path or content else None
            tap_service.add(model, interpreter, str(path or len(content)))
            weakref.finalize(interpreter, self._models.pop, id(interpreter), None).atexit = False
            self._models[id(interpreter)] = model
            if model.share and not why_not:
                model.profiler = KernelProfiler(interpreter)
        except Exception as error:
            tell_of_error("a LiteRT interpreter was not fully recorded", error)
        return model


def _why_not(given: Mapping[str, Any] | None) -> str | None:
    """Why the layers of an interpreter that was made with these arguments cannot be timed."""
    if given is None:
        return "the interpreter was made before the tap was installed"
    if given.get("experimental_delegates"):
        return "the program gives the interpreter delegates of its own"
    resolver = getattr(given.get("experimental_op_resolver_type"), "name", "AUTO")
    if resolver not in ("AUTO", "BUILTIN") or given.get("experimental_preserve_all_tensors"):
        return "only XNNPACK's kernels can be timed, and the program has turned it off"
    return None


class CompiledModelTap:
    """Times the whole calls of `CompiledModel`, which takes no delegate."""

    def __init__(self, runtime: str) -> None:
        self._runtime = runtime
        self._models: dict[int, TappedModel] = {}

    def install(self, kind: Any) -> None:
        runs = dict.fromkeys(("run_by_name", "run_by_index"), self._run)
        wrap_methods(kind, {"from_file": self._load, **runs})

    def _load(self, plain: Method) -> Method:
        def load(kind: type, model_path: Any, *arguments: Any, **keywords: Any) -> Any:
            start_ns = now_ns()
            compiled = plain(kind, model_path, *arguments, **keywords)
            self._add(compiled, str(model_path), now_ns() - start_ns)
            return compiled

        return load

    def _run(self, plain: Method) -> Method:
        _, key_name, inputs_name, *_ = inspect.signature(plain).parameters

        def run(compiled: Any, *arguments: Any, **keywords: Any) -> Any:
            model = self._models.get(id(compiled)) or self._add(compiled, "model", None)
            try:
                given = dict(zip((key_name, inputs_name), arguments, strict=False), **keywords)
                buffers, kind = given[inputs_name], given[key_name]
                named = buffers.items() if isinstance(buffers, Mapping) else enumerate(buffers)
                inputs = tuple((str(n), tuple(x.get_tensor_details()["shape"])) for n, x in named)
                key = kind, inputs
                signature = model.signatures.get(key) or model.add_signature(key, inputs, kind)
            except Exception as error:
                pass_on_interruption(error)
                signature = model.unknown
            return signature.call(plain, (compiled, *arguments), keywords)

        return run

    def _add(self, compiled: Any, path: str, load_ns: int | None) -> TappedModel:
        why_not = "LiteRT's CompiledModel shows no layers; its Interpreter does"
        model = TappedModel(
            Path(path).stem, {"runtime": self._runtime}, load_ns=load_ns, why_no_layers=why_not
        )
        weakref.finalize(compiled, self._models.pop, id(compiled), None).atexit = False
        self._models[id(compiled)] = model
        return tap_service.add(model, compiled, path)
