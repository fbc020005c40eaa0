"""What a network is made of. It is described once, and timings refer to it.

A GUID is unique within its process. `None` stands for a fact that the source does not give.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from .polynomial import Size, evaluate

Shape = tuple[int, ...]
"""A size of -1 is known only when the layer runs."""

SymbolicShape = tuple[Size, ...]
Settings = tuple[tuple[str, str], ...]
"""Names and values of what was configured, such as `("threads", "4")`."""

ENQUEUE = "enqueue only"
"""The `device` of a row whose time is that of queueing its work, and not of doing it."""

FILE_HASH = "file:"
"""Begins a `weights_hash` that is of the model's file, and so cannot be compared with others."""

WHY_NO_LAYERS = "layers_not_timed"
"""The setting of a network that says why its calls are timed only as a whole."""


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
    module: str | None = None
    """The dotted path of the model's module that it belongs to: `encoder.layer.0.attention`."""
    weights_hash: str | None = None
    """A hash of the constants that it reads."""


@dataclass(frozen=True, slots=True)
class Preparation:
    """Where the time of a load, or of making a plan, went."""

    parts_ns: tuple[tuple[str, int], ...] = ()
    """By name: `parsing`, `optimising`, `compiling`, `packing`, `tuning` and `other`."""
    caches: tuple[tuple[str, int, int], ...] = ()
    """The name of each cache that was asked, with its hits and its misses."""


@dataclass(frozen=True, slots=True)
class Network:
    """A loaded model. Its plans may add layers, such as copies between backends."""

    guid: int
    name: str
    layers: tuple[Layer, ...] = ()
    weights_hash: str | None = None
    load_ns: int | None = None
    preparation: Preparation | None = None
    """The parts of `load_ns`."""
    settings: Settings = ()
    """How this network is set up, where that is not the same for its whole process."""
    omitted: tuple[tuple[str, str], ...] = ()
    """Each node of the model file that is in no layer, with the reason."""


@dataclass(frozen=True, slots=True)
class Fallback:
    """A preferred backend's refusal of a layer."""

    backend: str
    reason: str


UNAVAILABLE = "it is not in this build, or failed to start"
"""The reason of a `Fallback` from a backend that could take no layer at all."""


@dataclass(frozen=True, slots=True)
class Formulas:
    """A row's shapes and costs in terms of its plan's symbols."""

    input_shapes: tuple[SymbolicShape, ...] = ()
    output_shapes: tuple[SymbolicShape, ...] = ()
    flops: "Size | None" = None
    bytes: "Size | None" = None


@dataclass(frozen=True, slots=True)
class Workload:
    """A layer made ready for one backend: a timed row. Its costs are those of one call."""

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
    parent: int | None = None
    """The GUID of the earlier row inside which this one runs, such as a module or a Loop."""
    formulas: Formulas | None = None
    """Set where the row depends on symbols. Such sizes are then -1 above, and such costs None."""


@dataclass(frozen=True, slots=True)
class Memory:
    """What one backend holds for a plan. Weights are shared by all plans of the network."""

    backend: str
    weight_bytes: int
    working_bytes: int


@dataclass(frozen=True, slots=True)
class Plan:
    """The rows that a network runs, in order, for one set of input shapes or over symbols."""

    guid: int
    network: Network
    workloads: tuple[Workload, ...]
    input_shapes: tuple[tuple[str, Shape], ...] = ()
    prepare_ns: int | None = None
    memory: tuple[Memory, ...] = ()
    symbols: tuple[str, ...] = ()
    """The sizes that differ between its inferences. Each inference carries their values."""
    input_formulas: tuple[tuple[str, SymbolicShape], ...] = ()
    """`input_shapes` in terms of the symbols, if there are any."""
    preparation: Preparation | None = None
    """The parts of `prepare_ns`."""


def shape_at(shape: SymbolicShape, sizes: Mapping[str, int]) -> Shape:
    """A shape for these values of the symbols, with -1 for a size that they do not give."""
    return tuple(-1 if (n := evaluate(size, sizes)) is None else n for size in shape)


def input_shapes_at(plan: Plan, sizes: Mapping[str, int]) -> tuple[tuple[str, Shape], ...]:
    """The shapes of a plan's inputs for these values of its symbols."""
    found = tuple((name, shape_at(shape, sizes)) for name, shape in plan.input_formulas)
    return found or plan.input_shapes


def workload_at(row: Workload, sizes: Mapping[str, int]) -> Workload:
    """The row with its formulas worked out. With no `sizes`, that fills in only the constants."""
    if (formulas := row.formulas) is None:
        return row
    return replace(
        row,
        input_shapes=tuple(shape_at(shape, sizes) for shape in formulas.input_shapes),
        output_shapes=tuple(shape_at(shape, sizes) for shape in formulas.output_shapes),
        flops=None if formulas.flops is None else evaluate(formulas.flops, sizes),
        bytes=None if formulas.bytes is None else evaluate(formulas.bytes, sizes),
        formulas=None,
    )


def with_formulas(row: Workload, formulas: Formulas) -> Workload:
    """The row with these shapes and costs. It keeps the formulas only if they name a symbol."""
    plain = workload_at(replace(row, formulas=formulas), {})
    constant = Formulas(plain.input_shapes, plain.output_shapes, plain.flops, plain.bytes)
    return plain if constant == formulas else replace(plain, formulas=formulas)
