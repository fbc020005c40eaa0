"""A compiled model of OpenVINO: its description, and its calls' signatures and ends."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...pipe.model import Shape
from ...pipe.tokens import token_facts
from ..injection.interruptions import pass_on_interruption
from ..recording.calls import Detail, Signature, TappedModel
from .collector import Collector
from .nodes import Nodes, NodeSample, shape_of

_PROPERTIES = "PERFORMANCE_HINT", "NUM_STREAMS", "INFERENCE_NUM_THREADS", "INFERENCE_PRECISION_HINT"

Expectation = tuple[Signature | None, Hashable, Shape]
"""A signature, a key and a shape: a call has that signature if its `inputs[key]` has that shape.

The key is `...` if `inputs` is itself the array, and None if the model's shapes are fixed."""
NO_EXPECTATION: Expectation = None, None, ()


@dataclass(frozen=True, slots=True, eq=False)
class AsyncCall:
    """An inference that was started. A callback of ours would need the GIL, so it is polled."""

    owner: "weakref.ref[Any]"
    """Its request, or its queue."""
    latency_ms: Callable[[Any], float]
    """Given the owner. It is not above 0 until the inference has ended."""
    end: Callable[[str | None, int | None], None]


class TappedCompiledModel(TappedModel):
    """A compiled model, with what its samples need and the calls that are under way."""

    def __init__(self, name: str, runtime: str, load_ns: int | None) -> None:
        super().__init__(name, {"runtime": runtime}, load_ns=load_ns)
        self.started: set[AsyncCall] = set()
        self._sampling: tuple[Collector, Nodes] | None = None
        self._names: list[str] = []
        self._fixed: list[tuple[int, ...]] | None = None

    def describe(self, compiled: Any, collector: Collector | None, why_not: str | None) -> None:
        ports = compiled.inputs
        self._names = [_name_of(port, at) for at, port in enumerate(ports)]
        shapes = list(map(shape_of, ports))
        self._fixed = None if any(-1 in shape for shape in shapes) else shapes
        devices = compiled.get_property("EXECUTION_DEVICES")
        known = compiled.get_property("SUPPORTED_PROPERTIES")
        where = devices if isinstance(devices, str) else ",".join(devices)
        self.settings["devices"] = where
        for name in filter(known.__contains__, _PROPERTIES):
            value = compiled.get_property(name)
            self.settings[name] = getattr(value, "to_string", value.__str__)()
        if collector is not None and where == "CPU":
            self._sampling = collector, Nodes(compiled)
        else:
            self.why_no_layers = why_not or f"only the CPU plugin shows layers, and this is {where}"

    def known_signature(self, inputs: Any) -> Signature | None:
        """The quick way to a signature, for fixed shapes or for arrays that were seen before."""
        if self._fixed is not None:
            return self.signatures.get(None)
        try:
            if type(inputs) is not dict:
                inputs = dict(enumerate(inputs)) if type(inputs) is list else {0: inputs}
            key: tuple[Any, ...] = ()
            for name in inputs:
                key += ((name, inputs[name].shape),)
            return self.signatures.get(key)
        except Exception as error:
            pass_on_interruption(error)
            return None

    def signature(self, request: Callable[[], Any], inputs: Any) -> Signature:
        """The signature of a call. Shapes that `inputs` does not give are the request's own."""
        try:
            key = None if self._fixed is not None else self._key(request, inputs)
            return self.signatures.get(key) or self._add(request, key)
        except Exception as error:  # the request will say what is wrong with them
            pass_on_interruption(error)
            return self.unknown

    def expectation(self, signature: Signature, inputs: Any) -> Expectation:
        """How to know another call like this one, if that takes one shape at most."""
        if self.started or self.is_traced or signature is self.unknown:
            return NO_EXPECTATION
        if self._fixed is not None:
            return signature, None, ()
        if len(self._names) == 1 and type(inputs) is np.ndarray:
            return signature, ..., inputs.shape
        if len(self._names) == 1 and type(inputs) in (dict, list, tuple) and len(inputs) == 1:
            key = next(iter(inputs)) if type(inputs) is dict else 0
            if type(inputs[key]) is np.ndarray:
                return signature, key, inputs[key].shape
        return NO_EXPECTATION

    def sample(self, signature: Signature) -> Detail | None:
        """Begin a sample, if one is due."""
        if signature.budget.countdown > 0 or self._sampling is None:
            return None
        sample = signature.start_sample(NodeSample, *self._sampling)
        return Detail(sample) if sample else None

    def poll(self) -> None:
        for call in tuple(self.started):
            self.finish(call, None, only_if_ended=True)

    def finish(self, call: AsyncCall, error_type: str | None, only_if_ended: bool = False) -> None:
        """Record an asynchronous call, unless another thread has."""
        owner = call.owner()
        latency_ms = 0.0 if owner is None else call.latency_ms(owner)
        if only_if_ended and owner is not None and latency_ms <= 0:
            return
        try:
            self.started.remove(call)
        except KeyError:
            return
        call.end(error_type, int(latency_ms * 1e6) if latency_ms > 0 else None)

    def _key(self, request: Any, inputs: Any) -> tuple[tuple[Hashable, tuple[int, ...]], ...]:
        if isinstance(inputs, Mapping):
            given = dict(inputs)
        elif isinstance(inputs, list | tuple) and inputs and hasattr(inputs[0], "shape"):
            given = dict(enumerate(inputs))
        else:
            given = {} if inputs is None else {0: inputs}
        key = tuple((name, _shape(value)) for name, value in given.items())
        if len(key) < len(self._names):
            return tuple((at, _shape(x)) for at, x in enumerate(request().input_tensors)) + key
        return key

    def _add(self, request: Any, key: Any) -> Signature:
        shapes = dict(enumerate(self._fixed or ()))
        for name, shape in key or ():
            shapes[name if isinstance(name, int) else _index_of(request(), name)] = shape
        inputs = tuple((name, shapes[at]) for at, name in enumerate(self._names))
        # A generator with a cache of its own has `beam_idx`.
        facts = (
            token_facts(inputs, _cached_tokens(dict(inputs))) if "beam_idx" in self._names else {}
        )
        return self.add_signature(key, inputs, tuple(map(bool, facts.values())), facts)


def _cached_tokens(shapes: Mapping[str, Shape]) -> int:
    """How many tokens a stateful generator has read, which its mask still covers; -1 if unknown."""
    mask, tokens = (shapes.get(name, ()) for name in ("attention_mask", "input_ids"))
    return mask[1] - tokens[1] if len(mask) == len(tokens) == 2 else -1


def _name_of(port: Any, index: int) -> str:
    return str(port.any_name) if port.names else f"input{index}"


def _index_of(request: Any, key: Any) -> int:
    """The place of the input that a name or a port stands for."""
    names = {key} if isinstance(key, str) else key.names
    ports = enumerate(request.model_inputs)
    return next(at for at, port in ports if names & port.names or (not names and port == key))


def _shape(value: Any) -> tuple[int, ...]:
    """The shape of an array, a tensor, a number or nested lists."""
    if isinstance(value, list | tuple):
        return (len(value), *(_shape(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))
