"""The nodes of a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

OPSET = 21
"""The base opset: backends see every standard operator in this version or a later one."""

FUSED_DOMAIN = "layertap"
"""The domain of the operators in `fused`. Their names start with `Fused` or `Quantised`."""


class Strategy(Protocol):
    """A visitor of layers."""

    def execute_strategy(self, layer: "Layer", descriptor: Any, name: str) -> None: ...


@dataclass(frozen=True, eq=False)
class Layer:
    """One operator, applied to named tensors. An empty name is an optional one left out."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Plain Python values and arrays. One that the model leaves at its default is absent."""
    domain: str = ""
    version: int = OPSET
    """The version of the domain's operator set."""
    sources: tuple[str, ...] = ()
    """The model file's nodes that this layer stands for, the main one first."""
    source_op: str | None = None
    """The operator to show to users, where that is not `op`."""
    captures: tuple[str, ...] = ()
    """Outer tensors that the layer's subgraphs read."""
    parts: tuple["Layer", ...] = ()
    """For a fused layer, the unfused layers that give the same result, in order."""
    opsets: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    """The version of each domain in which the layer's subgraphs are written."""
    module: str | None = field(default=None, kw_only=True)
    """The dotted path of the model's module that the layer belongs to."""

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The tensors that the layer reads: the inputs that are present, then its captures."""
        return (*filter(None, self.inputs), *self.captures)

    @cached_property
    def writes(self) -> tuple[str, ...]:
        """The tensors that the layer writes: the outputs that are present."""
        return tuple(filter(None, self.outputs))

    @property
    def qualified_op(self) -> str:
        """The operator's key in tables: its name, after its domain if that is a foreign one."""
        return self.op if self.domain in ("", FUSED_DOMAIN) else f"{self.domain}.{self.op}"

    @property
    def shown_op(self) -> str:
        """The operator's name as users see it."""
        return self.source_op or self.op

    @property
    def descriptor(self) -> Any:
        """The layer's parameters."""
        return self.attributes

    def input(self, slot: int) -> str:
        """The tensor at an input slot; empty if there is none."""
        return self.inputs[slot] if slot < len(self.inputs) else ""

    def clone(self, **changes: Any) -> Self:
        """A copy, which shares everything that `changes` does not name."""
        return replace(self, **changes)

    def execute_strategy(self, strategy: Strategy) -> None:
        """Accept a visitor."""
        strategy.execute_strategy(self, self.descriptor, self.name)

    def __repr__(self) -> str:
        return f"layer {self.name!r} ({self.shown_op})"


@dataclass(frozen=True, slots=True)
class PreCompiledDescriptor:
    """The slot counts of a PreCompiled layer."""

    num_input_slots: int
    num_output_slots: int


@dataclass(frozen=True, eq=False, repr=False)
class PreCompiledLayer(Layer):
    """Stands for a subgraph that one backend has compiled; `parts` are its members.

    Only that backend knows what the object does, so the layer's shapes are not validated.
    """

    backend: str = ""
    pre_compiled_object: Any = None

    @property
    def descriptor(self) -> PreCompiledDescriptor:
        return PreCompiledDescriptor(len(self.inputs), len(self.outputs))
