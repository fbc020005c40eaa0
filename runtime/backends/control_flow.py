"""The place of If, Loop, Scan and SequenceMap, where no backend takes them whole."""

from ..graph import Layer, Tensors
from .interface import Backend, WorkloadFactory


class _RuntimeItself(Backend):
    """Stands for the runtime in placements and rows. The planner makes its stages."""

    name = "Runtime"
    needs_static_shapes, _takes_symbols = False, True

    def decline(self, layer: Layer, tensors: Tensors) -> str | None:
        return "it runs only control flow"

    def create_workload_factory(self, network_id: int) -> WorkloadFactory:
        raise NotImplementedError("the planner makes the stages of control flow")


RUNTIME = _RuntimeItself()
