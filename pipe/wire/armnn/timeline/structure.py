"""What the readers and writers of networks and plans have in common."""

from dataclasses import dataclass, field
from typing import Protocol

from ....model import Network, Plan
from ...values import parents_of


@dataclass(slots=True)
class StructureChanges:
    """What has come and gone since the last batch."""

    networks: list[Network] = field(default_factory=list)
    plans: list[Plan] = field(default_factory=list)
    retired: list[Plan] = field(default_factory=list)
    unloaded: list[Network] = field(default_factory=list)


class StructureReader(Protocol):
    """Builds networks and plans from the timeline messages that are not about inferences."""

    def tag(self, guid: int, attribute: str, value: str) -> None: ...

    def link(self, head: int, attribute: str, tail: int) -> None: ...

    def end(self, guid: int) -> None: ...

    def find_plan(self, network: int, workloads: bytes) -> tuple[Plan, list[int] | None] | None:
        """The plan that ran these workloads and, unless all are, which of them are its rows.

        They are given as int64 GUIDs. None if they do not make a whole inference.
        """

    def take_changes(self, last: bool) -> StructureChanges:
        """Return and clear what has been loaded and unloaded since the last call."""


def leaf_mask(plan: Plan) -> list[bool]:
    """Whether each row has no row inside it. Only those have executions."""
    parents = set(parents_of(plan.workloads))
    return [row.guid not in parents for row in plan.workloads]
