"""An onnxruntime session as a tapped model: its description, and its calls' signatures."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...pipe.model import Fallback, Shape
from ...pipe.model.structure import UNAVAILABLE
from ...pipe.tokens import CACHE, token_facts
from ..injection.interruptions import pass_on_interruption
from ..recording.calls import Signature, TappedModel
from ..recording.fingerprint import fingerprint
from .nodes import CPU_PROVIDER, NodeReader, backend_name

ENQUEUEING_PROVIDERS = frozenset(
    ("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX", "CANN", "WebGpu", "Dml")
)
"""Their nodes return before the work is done, so the profile has only the time to enqueue it."""
_SESSION_OPTIONS = (
    "intra_op_num_threads", "inter_op_num_threads", "execution_mode", "graph_optimization_level",
)  # fmt: skip


class TappedSession(TappedModel):
    """A session, with what its calls and samples need."""

    def __init__(self, name: str, settings: Mapping[str, object], **options: Any) -> None:
        self.by_shapes: dict[Any, Any] = {}
        """A tree with a level for each of `varying_inputs`. A leaf has its signature under None."""
        super().__init__(name, settings, **options)
        self.nodes = NodeReader()
        self._fixed_shapes = {
            name: tuple(shape)
            for name, shape in self.declared.items()
            if shape and all(isinstance(size, int) for size in shape)
        }
        self.varying_inputs = tuple(x for x in self.declared if x not in self._fixed_shapes)

    def forget_signatures(self) -> None:
        super().forget_signatures()
        self.by_shapes.clear()

    def signature(self, feed: Any) -> Signature:
        """The signature of a call, for inputs of any kind."""
        try:
            shapes = {str(name): _shape(value) for name, value in feed.items()}
            key = *shapes, *shapes.values()
            return self.signatures.get(key) or self._add(key, shapes)
        except Exception as error:  # the session will say what is wrong with them
            pass_on_interruption(error)
            return self.unknown

    def _add(self, key: tuple[Any, ...], shapes: dict[str, Shape]) -> Signature:
        inputs, facts = tuple(sorted(shapes.items())), {}
        if cache := shapes.get(f"{CACHE}.0.key") or shapes.get(f"{CACHE}.0.decoder.key"):
            facts = token_facts(inputs, cache[-2])
        signature = self.add_signature(key, inputs, tuple(map(bool, facts.values())), facts)
        if shapes.keys() == self.declared.keys() and self._fixed_shapes.items() <= shapes.items():
            branch = self.by_shapes
            for name in self.varying_inputs:
                branch = branch.setdefault(shapes[name], {})
            branch[None] = signature
        return signature


def describe(
    session: Any, asked: Any, load_ns: int | None, runtime: str, why_no_layers: str | None
) -> TappedSession:
    """The model of a session for which the program `asked` for these providers."""
    path, providers = session._model_path, session.get_providers()
    options, backends = session.get_session_options(), list(map(backend_name, providers))
    settings = {"runtime": runtime, "providers": ",".join(backends)}
    for name in _SESSION_OPTIONS:
        settings[name] = getattr(value := getattr(options, name), "name", value)
    if devices := ENQUEUEING_PROVIDERS.intersection(backends):
        why_no_layers = f"on {min(devices)}, onnxruntime times only the enqueueing of a node"
    if options.enable_profiling:
        why_no_layers = "the program has turned on the session's own profiling"
    model = TappedSession(
        Path(path).stem if path else session.get_modelmeta().graph_name or "model",
        settings,
        declared={each.name: each.shape for each in session.get_inputs()},
        load_ns=load_ns,
        why_no_layers=why_no_layers,
    )
    model.file_hash = fingerprint(path or session._model_bytes)
    model.nodes = NodeReader(list(_fallbacks(asked, providers)))
    return model


def _fallbacks(asked: Any, providers: list[str]) -> Iterator[Fallback]:
    """Why a node that runs on the CPU is not on each provider that the program preferred."""
    for provider in asked or providers:
        name = provider if isinstance(provider, str) else provider[0]
        if name == CPU_PROVIDER:
            return
        if name not in providers:
            yield Fallback(backend_name(name), UNAVAILABLE)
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
