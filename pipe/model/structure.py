"""What a network is made of. It is described once, and timings refer to it.

A GUID is unique within its process. `None` stands for a fact that the source does not give.
"""

from dataclasses import dataclass

Shape = tuple[int, ...]
"""A size of -1 is known only when the layer runs."""


@dataclass(frozen=True, slots=True)
class Layer:
    """One named operation of a network."""

    guid: int
    name: str
    """Unique within the network, and the same after a restart."""
    op: str | None = None
    sources: tuple[str, ...] = ()
    """The nodes of the model file that this layer came from, the main one first."""
    fed_by: tuple[int, ...] = ()
    """The GUIDs of the layers whose results this one reads."""
    members: tuple[str, ...] = ()
    """The layers inside a PreCompiled layer. They have no times of their own."""


@dataclass(frozen=True, slots=True)
class Network:
    """A loaded model. Its plans may add layers, such as copies between backends."""

    guid: int
    name: str
    layers: tuple[Layer, ...] = ()
    weights_hash: str | None = None
    load_ns: int | None = None


@dataclass(frozen=True, slots=True)
class Fallback:
    """A preferred backend's refusal of a layer."""

    backend: str
    reason: str


@dataclass(frozen=True, slots=True)
class Workload:
    """A layer made ready for one backend and one set of shapes: a timed row."""

    guid: int
    layer: Layer
    backend: str
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    flops: int | None = None
    bytes: int | None = None
    """The size of all that the layer reads and writes, each tensor counted once."""
    fallbacks: tuple[Fallback, ...] = ()
    device: str | None = None
    """The device that timed this row; None for the calling thread."""


@dataclass(frozen=True, slots=True)
class Memory:
    """What one backend holds for a plan. Weights are shared by all plans of the network."""

    backend: str
    weight_bytes: int
    working_bytes: int


@dataclass(frozen=True, slots=True)
class Plan:
    """The rows that a network runs, in order, for one set of input shapes."""

    guid: int
    network: Network
    workloads: tuple[Workload, ...]
    input_shapes: tuple[tuple[str, Shape], ...] = ()
    prepare_ns: int | None = None
    memory: tuple[Memory, ...] = ()
