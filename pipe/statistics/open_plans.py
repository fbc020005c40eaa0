"""What a sink keeps for each plan of each process, for as long as that plan may still run."""

from collections.abc import Callable
from typing import Generic, TypeVar

from ..model import Batch, Plan

MAX_PLANS = 256
MAX_ROWS = 1 << 16
"""Past either limit, the plan that has not run for the longest is closed."""

State = TypeVar("State")


class OpenPlans(Generic[State]):
    """A bounded table of one state for each plan and process, made by `open_plan` on first use."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, int], tuple[Plan, State]] = {}
        self._rows = 0

    def get(self, runtime_id: str, plan: Plan, open_plan: Callable[[Plan], State]) -> State:
        key = runtime_id, plan.guid
        known = self._close(key)
        # Each file of a recording describes the plan again, as an equal object.
        same = known is not None and (known[0] is plan or known[0] == plan)
        state = known[1] if known and same else open_plan(plan)
        self._rows += len(plan.workloads)
        while self._open and (len(self._open) >= MAX_PLANS or self._rows > MAX_ROWS):
            self._close(next(iter(self._open)))
        self._open[key] = plan, state
        return state

    def close(self, runtime_id: str, plan: Plan) -> None:
        self._close((runtime_id, plan.guid))

    def close_ended(self, batch: Batch) -> None:
        """Close the plans that the batch retires, and those of what it unloads or ends."""
        runtime_id = batch.process.runtime_id
        for plan in batch.retired:
            self.close(runtime_id, plan)
        if batch.last or batch.unloaded:
            unloaded = {network.guid for network in batch.unloaded}
            for key, (plan, _) in list(self._open.items()):
                if key[0] == runtime_id and (batch.last or plan.network.guid in unloaded):
                    self._close(key)

    def _close(self, key: tuple[str, int]) -> tuple[Plan, State] | None:
        if known := self._open.pop(key, None):
            self._rows -= len(known[0].workloads)
        return known


def ends_plans(batch: Batch) -> bool:
    """Whether the batch says of any plan that it will not run again."""
    return bool(batch.retired or batch.unloaded or batch.last)
