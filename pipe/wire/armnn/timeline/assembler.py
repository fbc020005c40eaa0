"""Assembles the timeline's events and workload executions into whole inferences."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from .....errors import ProtocolError
from ....model import Column, Inferences, Plan
from ..strings import unescape
from .columns import ENDED, EXECUTION, INFERENCE, STARTED, WORKLOAD, ColumnBuilder, InferenceLabels
from .layertap_structure_reader import LayertapStructureReader
from .messages import END, START
from .structure import StructureReader

Value = TypeVar("Value")

MAX_UNFINISHED = 4096
"""Events without a link, executions without an end, and inferences likewise: so many of each."""
MAX_WAITING_ROWS = 1 << 20
MAX_UNTIMED_ROWS = 1 << 24
"""They take no room on the wire, but do in a batch."""
UNKNOWN = -1
_NO_ROWS = np.empty((0, 5), np.int64)


def put_bounded(table: dict[int, Value], guid: int, value: Value) -> None:
    """Set an entry and, past MAX_UNFINISHED, evict the older half of the table.

    An entry that awaits a lost packet would otherwise stay for ever.
    """
    table[guid] = value
    if len(table) > MAX_UNFINISHED:
        for old in list(table)[: MAX_UNFINISHED // 2]:
            del table[old]


@dataclass(slots=True, eq=False)
class _PendingInference:
    """What has been read so far of one inference."""

    network: int = UNKNOWN
    thread: int = UNKNOWN
    start_ns: int = UNKNOWN
    end_ns: int = UNKNOWN
    plan: int | None = None
    error: str | None = None
    sizes: str | None = None
    calls: str | None = None


class Assembler:
    """Collects inferences and their executions, until `take` returns the complete ones.

    `tag`, `link` and `event` return whether the entity was an inference or an execution.
    """

    def __init__(self, structure: StructureReader) -> None:
        self._structure = structure
        self._pending: dict[int, _PendingInference] = {}
        self._scanned: list[Column] = []
        self._executions: dict[int, list[int]] = {}
        self._loose_rows: list[list[int]] = []
        self._tables: list[Column] = []
        self._sequences: dict[int, int] = {}
        self._latest: dict[int, int] = {}
        self._any_ended = False

    def add_scanned(self, runs: Column, rows: Column) -> None:
        """Add the inferences and executions that the scanner found.

        Complete inferences stay in a table: an object for each would cost more than scanning ten
        layers does.
        """
        start_ns, end_ns, plain = runs[:, 3:].T
        plain = (plain != 0) & (start_ns >= 0) & (start_ns <= end_ns)
        self._scanned.append(runs.compress(plain, axis=0)[:, :5])
        for guid, *facts, _ in runs.compress(~plain, axis=0).tolist():
            self._pending[guid] = _PendingInference(*facts)
        self._any_ended |= bool(len(runs))
        self._tables.append(rows)

    def tag(self, guid: int, attribute: str, value: str) -> bool:
        if attribute == "type" and value == "workload_execution":
            put_bounded(self._executions, guid, [UNKNOWN, guid, UNKNOWN, UNKNOWN, UNKNOWN])
        elif attribute == "type" and value == "inference":
            self._pending.setdefault(guid, _PendingInference())
        elif (run := self._pending.get(guid)) is None:
            return guid in self._executions
        elif attribute == "plan":
            run.plan = int(value)
        elif attribute in ("error", "sizes", "calls"):
            setattr(run, attribute, unescape(value))
        return True

    def link(self, head: int, attribute: str, tail: int) -> bool:
        if (row := self._executions.get(tail)) is not None:
            row[INFERENCE if attribute == "child" else WORKLOAD] = head
        elif (run := self._pending.get(tail)) is not None:
            run.network = head
        else:
            return False
        return True

    def event(self, guid: int, name: str, time_ns: int, thread: int) -> bool:
        if (row := self._executions.get(guid)) is not None:
            if name == START:
                row[STARTED] = time_ns
            elif name == END:
                row[ENDED] = time_ns
                del self._executions[guid]
                if 0 <= row[STARTED] <= time_ns:
                    self._loose_rows.append(row)
        elif (run := self._pending.get(guid)) is not None:
            run.thread = thread
            if name == START:
                run.start_ns = time_ns
            elif name == END:
                run.end_ns, self._any_ended = time_ns, True
        else:
            return False
        return True

    def take(self, last: bool) -> tuple[tuple[Inferences, ...], int]:
        """The inferences that are now whole, and the count of those that never will be."""
        if self._loose_rows:
            self._tables.append(np.array(self._loose_rows, np.int64))
            self._loose_rows = []
        crowded = len(self._pending) > MAX_UNFINISHED or len(self._tables) > MAX_UNFINISHED
        if not (self._any_ended or last or crowded):
            return self._check_size(), 0
        rows = _in_order(np.concatenate([_NO_ROWS, *self._tables]))
        owners = rows[:, INFERENCE].copy()
        blocks = self._build_blocks(rows, owners)
        lost = self._drop_incomplete(last)
        waiting = [rows[first:stop] for first, stop in _extents(owners, list(self._pending))]
        self._tables = [np.concatenate(waiting)] if waiting else []
        self._any_ended = any(run.end_ns != UNKNOWN for run in self._pending.values())
        self._check_size()
        return blocks, lost

    def _check_size(self) -> tuple[()]:
        if sum(map(len, self._tables)) > MAX_WAITING_ROWS:
            raise ProtocolError(f"over {MAX_WAITING_ROWS} executions await their inferences' ends")
        return ()

    def _take_ended(self) -> Column:
        """(GUID, network, thread, start, end) of each inference that has ended, by GUID."""
        others = [
            (guid, run.network, run.thread, run.start_ns, run.end_ns)
            for guid, run in self._pending.items()
            if run.end_ns != UNKNOWN
        ]
        ended = np.concatenate([*self._scanned, np.array(others, np.int64).reshape(-1, 5)])
        self._scanned = []
        _, order = np.unique(ended[:, 0], return_index=True)
        return ended.take(order, axis=0)

    def _build_blocks(self, rows: Column, owners: Column) -> tuple[Inferences, ...]:
        """Turn the inferences that have ended into one `Inferences` for each plan.

        Consecutive plain inferences that ran the same workloads are handled together.
        """
        ended = self._take_ended()
        guids, networks, threads = ended[:, :3].T.tolist()
        self._latest = dict(zip(threads, guids, strict=True))
        workloads = rows[:, WORKLOAD].copy().tobytes()  # `tobytes` is slow over strides
        ran = [workloads[8 * first : 8 * stop] for first, stop in _extents(owners, ended[:, 0])]
        kinds = list(zip(networks, ran, map(self._pending.get, guids), strict=True))
        builders: dict[int, ColumnBuilder] = {}
        stretches = itertools.groupby(range(len(kinds)), kinds.__getitem__)
        for (network, executed, run), places in stretches:
            stretch = list(places)
            if (found := self._plan_of(network, executed, run)) is None:
                for guid, *facts in ended[stretch].tolist():
                    self._pending.setdefault(guid, _PendingInference(*facts))
                continue
            self._pending.pop(guids[stretch[0]], None)
            plan, picked = found
            if (builder := builders.get(id(plan))) is None:
                builder = builders[id(plan)] = ColumnBuilder(plan)
            sequence = self._sequences.get(plan.network.guid, 0)
            put_bounded(self._sequences, plan.network.guid, sequence + len(stretch))
            if run is None:
                builder.add(stretch, sequence, picked)
            else:
                named = None if run.plan is None else executed
                builder.add(
                    stretch,
                    sequence,
                    picked,
                    InferenceLabels(named, run.error, run.sizes, run.calls),
                )
        if sum(builder.cells for builder in builders.values()) > len(rows) + MAX_UNTIMED_ROWS:
            raise ProtocolError(f"untimed inferences of over {MAX_UNTIMED_ROWS} rows came at once")
        return tuple(builder.columns(ended, rows, owners) for builder in builders.values())

    def _plan_of(
        self, network: int, workloads: bytes, run: _PendingInference | None
    ) -> tuple[Plan, list[int] | None] | None:
        if run is not None:
            if not 0 <= run.start_ns <= run.end_ns:
                return None
            if run.plan is not None and isinstance(self._structure, LayertapStructureReader):
                plan = self._structure.plans.get(run.plan)
                return None if plan is None else (plan, None)
            run.plan = None
        return self._structure.find_plan(network, workloads)

    def _drop_incomplete(self, last: bool) -> int:
        """Discard the inferences that cannot complete or are past the limit. Returns how many."""
        excess = len(self._pending) - MAX_UNFINISHED // 2
        incomplete = [
            guid
            for index, (guid, run) in enumerate(self._pending.items())
            if last or index < excess or self._cannot_complete(guid, run)
        ]
        for guid in incomplete:
            del self._pending[guid]
        return len(incomplete)

    def _cannot_complete(self, guid: int, run: _PendingInference) -> bool:
        """Whether all of a pending inference's packets must have arrived by now.

        From layertap, that is so once it has ended. Arm NN's asynchronous call sends the END before
        the work, so there it is so only once the same thread has ended a later inference.
        """
        if isinstance(self._structure, LayertapStructureReader):
            return run.end_ns != UNKNOWN
        return guid < self._latest.get(run.thread, guid)


def _extents(owners: Column, guids: Column | list[int]) -> Iterator[tuple[int, int]]:
    """Where each of these inferences' rows start and stop."""
    wanted = np.asarray(guids, np.int64)
    firsts, stops = owners.searchsorted(wanted), owners.searchsorted(wanted, "right")
    return zip(firsts.tolist(), stops.tolist(), strict=True)


def _in_order(rows: Column) -> Column:
    """The rows sorted by inference, then by execution: GUIDs rise along a thread."""
    inferences, executions = rows[:, INFERENCE], rows[:, EXECUTION]
    if not ((inferences[1:] < inferences[:-1]) | (executions[1:] < executions[:-1])).any():
        return rows
    order = np.argsort(rows[:, EXECUTION], kind="stable")
    return rows.take(order[np.argsort(rows[order, INFERENCE], kind="stable")], axis=0)
