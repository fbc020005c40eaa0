"""What a backend implements.

    Backend            one for each runtime: says which layers it takes
      BackendContext   optional hooks around load, unload and enqueue
      WorkloadFactory  one for each loaded network: owns its packed weights
        Stage          consecutive layers made ready for one set of shapes; never changes
          Runner       a stage's working memory: one for each working-memory handle

A backend that runs one layer at a time from Python needs only `Backend` and `LayerwiseFactory`.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from ...errors import BackendError, ConfigurationError
from ..graph import Graph, Layer, Tensors

if TYPE_CHECKING:
    from ...pipe import ProfilingService

INTERFACE_VERSION = (1, 0)
"""A backend loads if its major version is this one and its minor version is not later."""

ALIGNMENT = 64

Stamps = NDArray[np.int64]

DeviceTimes = Callable[[], tuple[NDArray[np.int64], NDArray[np.int64]]]
"""Gives each row's start and end on the host's clock. It is called later, on another thread."""


class Allocator(Protocol):
    """An application's own source of working memory for one backend."""

    def allocate(self, size: int, alignment: int) -> Any:
        """A writable buffer; for a backend on a device, a buffer of that device."""

    def free(self, buffer: Any) -> None: ...


@dataclass(frozen=True)
class BackendSettings:
    """The application's settings for one backend."""

    threads: int | None = None
    """None leaves the choice to the backend."""
    options: Mapping[str, Any] = field(default_factory=dict)
    allocator: Allocator | None = None

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Allocate aligned host memory, which is freed when the last view of it dies."""
        if self.allocator is None:
            block = np.empty(size + ALIGNMENT, np.uint8)
            start = -block.ctypes.data % ALIGNMENT
            return block[start : start + size]
        buffer = self.allocator.allocate(size, ALIGNMENT)
        block = np.frombuffer(memoryview(buffer), np.uint8)
        weakref.finalize(block, self.allocator.free, buffer)
        if len(block) < size or block.ctypes.data % ALIGNMENT or not block.flags.writeable:
            raise BackendError(
                f"the custom allocator did not give {size} writable bytes aligned to {ALIGNMENT}"
            )
        return block[:size]


@dataclass(frozen=True)
class Segment:
    """Consecutive layers of one backend, in an order in which they can run."""

    layers: tuple[Layer, ...]
    inputs: tuple[str, ...]
    """Tensors that come from outside the segment. Constants are not among them."""
    outputs: tuple[str, ...]
    """Tensors that are needed outside it. Its own layers may read them too."""
    tensors: Tensors


@dataclass(frozen=True, slots=True)
class Transfer:
    """A row that copies one of a segment's inputs or outputs, or changes its layout."""

    tensor: str
    inward: bool


class Runner(ABC):
    """Runs a stage. One thread uses it at a time; others may use other runners of the stage."""

    @abstractmethod
    def run(self, inputs: Sequence[Any], into: Sequence[Any] | None, timed: bool) -> Sequence[Any]:
        """Run the stage to completion. Return its outputs as C-ordered arrays that the caller owns.

        Inputs are C-ordered, aligned to their type, of the planned shape, and not to be written.
        `into` has, for each output, None or an array of that kind to fill and return.
        If `timed`, write the time at which each row ends into the runner's stamps.
        Raise ExecutionError, naming the layer, for a fault in the data such as a bad index.
        """

    def take_device_times(self) -> DeviceTimes | None:
        """After a timed run on a device, a function that fetches the rows' device times.

        A runner that returns one need write only its last stamp.
        """
        return None


class Stage(ABC):
    """A compiled segment."""

    rows: Sequence[Layer | Transfer]
    """Each of the segment's layers once, and any copies, in the order in which they run."""
    working_bytes: int = 0
    """The working memory that each runner holds."""
    device: str | None = None
    """The name of the device that times the rows, if that is not the calling thread."""
    sample_every: int = 1
    """Rows are timed in one inference of this many, for backends where timing is costly."""

    @abstractmethod
    def create_runner(self, stamps: Stamps) -> Runner:
        """Allocate a runner. `stamps` has one entry a row, and stays at its address."""


class WorkloadFactory(ABC):
    """Makes the stages of one loaded network. It is called by one thread at a time."""

    @property
    def weight_bytes(self) -> int:
        """The size of what the backend has made from the network's constants so far."""
        return 0

    @abstractmethod
    def compile(self, segment: Segment) -> Stage:
        """Compile a segment, whose layers the backend has accepted with these very tensors."""

    def close(self) -> None:  # noqa: B027 - optional
        """Free the network's resources. Called at unload, when nothing of it is running."""

    def _reset_variables(self) -> None:  # noqa: B027 - optional
        """Forget what earlier inferences have left for the next."""


class BackendContext:
    """Hooks around every network's load, unload and inference. Raising refuses the step."""

    def before_load_network(self, network_id: int) -> None:
        """Called before a load. If the load then fails, the two unload hooks follow."""

    def after_load_network(self, network_id: int) -> None:
        """Called when the network is ready to run."""

    def before_unload_network(self, network_id: int) -> None:
        """Called before an unload. Raising keeps the network loaded."""

    def after_unload_network(self, network_id: int) -> None:
        """Called when the network's factory has been closed."""

    def after_enqueue_workload(self, network_id: int) -> None:
        """Called when an inference has finished."""


class Backend(ABC):
    """Accepts or declines layers, and makes the factories that compile them.

    Instantiating one is cheap, and opens no device.
    """

    name: ClassVar[str]
    interface_version: ClassVar[tuple[int, int]] = INTERFACE_VERSION
    option_names: ClassVar[frozenset[str]] = frozenset()
    """The keys that `settings.options` may have."""
    needs_static_shapes: ClassVar[bool] = True
    """If true, the backend is never given a layer whose shapes depend on the data."""
    takes_fused_layers: ClassVar[bool] = False
    """If false, the backend is offered only ONNX operators, never those of `graph.fused`."""
    compiles_subgraphs: ClassVar[bool] = False
    """If true, its layers are gathered into PreCompiled layers through `compile_subgraph`."""

    def __init__(self, settings: BackendSettings | None = None) -> None:
        self.settings = settings or BackendSettings()
        if unknown := sorted(self.settings.options.keys() - self.option_names):
            known = ", ".join(sorted(self.option_names)) or "none"
            raise ConfigurationError(f"{self.name} has no option {unknown[0]!r}; it has: {known}")

    def unavailable(self) -> str | None:
        """Why the backend cannot work on this machine; None if it can."""
        return None

    def describe(self) -> str:
        """One line on what an available backend runs on."""
        return ""

    @abstractmethod
    def decline(self, layer: Layer, tensors: Tensors) -> str | None:
        """Why the backend will not run this layer; None if it will.

        It is asked when the network is optimised, where a shape may be symbolic or unknown (then
        give the benefit of the doubt), and again for each plan, with the shapes that will run.
        """

    def _infer(self, layer: Layer, tensors: Tensors) -> Tensors | None:
        """The outputs of an operator that ONNX does not define; None if it cannot tell."""
        return None

    @abstractmethod
    def create_workload_factory(self, network_id: int) -> WorkloadFactory: ...

    def create_context(self) -> BackendContext | None:
        """Create the backend's hooks, if any. Called once, before its first network is loaded."""
        return None

    def register_counters(self, service: "ProfilingService") -> None:  # noqa: B027 - optional
        """Add the backend's own counters to the directory. Called once, like `create_context`."""

    def compile_subgraph(self, subgraph: Graph) -> Any:
        """Compile `subgraph`, and return the object for the PreCompiled layer that replaces it."""
        raise BackendError(f"{self.name} does not compile subgraphs")

    def owns(self, value: object) -> bool:
        """Whether `value` is an array on this backend's device, with a `shape` and a `dtype`.

        The backend's runners take such arrays as inputs and in `into`.
        """
        return False

    def to_host(self, value: Any) -> NDArray[Any]:
        """Copy one of the backend's device arrays to the host, for another backend's stage."""
        return np.asarray(value)

    def close(self) -> None:  # noqa: B027 - optional
        """Free the backend's resources. Called when the runtime closes, after all unloads."""
