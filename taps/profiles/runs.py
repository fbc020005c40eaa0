"""Makes batches of the runs that a profile holds, with one plan over symbols for each network."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ...pipe.model import NOT_MEASURED, Batch, ClockAnchor, Inferences, Layer, Network, Process
from ...pipe.model.facts import size_fact
from ..recording.plans import Inputs, PlanBuilder, Totals, row_times
from ..recording.rows import Row, Timing

BATCH_FIGURES = 1 << 16
"""A batch ends after about so many calls of rows."""
MAX_PLANS = 256
"""Runs of further networks, or of inputs of further ranks, count as dropped."""
DEFAULT_NETWORK = "model"
"""No format names its model. One name for all lets `diff` pair them."""


@dataclass(frozen=True, slots=True)
class Run:
    """One inference, with every call of a row, a parent before its children."""

    start_ns: int
    end_ns: int
    timings: list[Timing]
    thread_id: int = 0
    network: str = DEFAULT_NETWORK
    input_row: str | None = None
    """The row whose inputs stand in for the model's, which no format gives; else the first."""

    @property
    def inputs(self) -> Inputs:
        rows = (x for x in self.timings if self.input_row in (None, x.row.name))
        shapes = next((x.input_shapes for x in rows if x.input_shapes), ())
        return tuple((f"input{index}", shape) for index, shape in enumerate(shapes))


@dataclass(slots=True)
class Profile:
    """What a file says besides its runs. Its reader fills this in before it yields the first."""

    runtime: str
    runtime_id: str
    pid: int = 0
    host: str = ""
    anchor: ClockAnchor | None = None
    load_ns: int | None = None
    incomplete: int = 0
    """Runs whose end is missing from the file. It is read after the last."""


@dataclass(slots=True)
class _NetworkState:
    network: Network | None = None
    layers: dict[str, Layer] = field(default_factory=dict)
    sequence: Iterator[int] = field(default_factory=itertools.count)


def batches_of(profile: Profile, runs: Iterable[Run]) -> Iterator[Batch]:
    """The runs as one process's batches; none at all if there are no runs."""
    maker, figures = _BatchMaker(profile), 0
    chunk: list[Run] = []
    for run in runs:
        if figures > BATCH_FIGURES:
            yield maker.batch(chunk, last=False)
            chunk, figures = [], 0
        chunk.append(run)
        figures += 16 + max(len(run.timings), maker.most_rows)
    if chunk:
        yield maker.batch(chunk, last=True)


class _BatchMaker:
    def __init__(self, profile: Profile) -> None:
        self.most_rows = 0
        self._profile, self._new_guid = profile, itertools.count(1).__next__
        self._networks: dict[str, _NetworkState] = defaultdict(_NetworkState)
        self._builders: dict[tuple[str, tuple[int, ...]], PlanBuilder] = {}

    def batch(self, runs: list[Run], last: bool) -> Batch:
        groups: dict[PlanBuilder, list[tuple[Run, Totals, int]]] = defaultdict(list)
        for run in runs:
            key = run.network, tuple(len(shape) for _, shape in run.inputs)
            if key not in self._builders and len(self._builders) < MAX_PLANS:
                self._builders[key] = PlanBuilder({})
            if (builder := self._builders.get(key)) is not None:
                sequence = next(self._networks[run.network].sequence)
                groups[builder].append((run, Totals(run.timings), sequence))
        known = {name for name, state in self._networks.items() if state.network}
        earlier = [builder.plan for builder in groups]
        blocks = tuple(self._inferences(*group) for group in groups.items())
        changed = [
            (old, x.plan) for old, x in zip(earlier, blocks, strict=True) if old is not x.plan
        ]
        networks = {x.plan.network.name: x.plan.network for x in blocks}
        profile = self._profile
        lost = len(runs) - sum(map(len, blocks)) + last * profile.incomplete
        return Batch(
            Process(
                profile.runtime_id, profile.pid, profile.runtime, profile.host, profile.runtime
            ),
            profile.anchor,
            networks=tuple(network for name, network in networks.items() if name not in known),
            plans=tuple(new for _, new in changed),
            inferences=blocks,
            dropped={"incomplete": lost} if lost else {},
            retired=tuple(old for old, _ in changed if old),
            last=last,
        )

    def _inferences(self, builder: PlanBuilder, group: list[tuple[Run, Totals, int]]) -> Inferences:
        sizes = [builder.observe(run.inputs, totals) for run, totals, _ in group]
        if builder.is_stale:  # the symbols have changed, so the earlier sizes are out of date
            sizes = [builder.observe(run.inputs, totals) for run, totals, _ in group]
            self._build_plan(builder, group[0][0].network)
        plan, count = builder.plan, len(group)
        assert plan is not None
        timed = {place: totals for place, (_, totals, _) in enumerate(group) if totals}
        starts_ns, own_ns, calls = row_times(plan, count, timed)
        columns = [(number, x.thread_id, x.start_ns, x.end_ns) for x, _, number in group]
        sequence, thread_id, start_ns, end_ns = np.array(columns, np.int64).T
        unmeasured = np.full(count, NOT_MEASURED, np.int64)
        return Inferences(
            plan, sequence, thread_id, start_ns, end_ns, unmeasured, unmeasured, starts_ns, own_ns,
            np.zeros((count, 16), np.uint8), np.zeros((count, 8), np.uint8),
            np.zeros(count, np.uint8),
            facts={
                size_fact(symbol): np.array([x.get(symbol, NOT_MEASURED) for x in sizes], np.int64)
                for symbol in plan.symbols
            },
            layer_calls=calls,
        )  # fmt: skip

    def _build_plan(self, builder: PlanBuilder, name: str) -> None:
        state = self._networks[name]

        def layer_of(row: Row) -> Layer:
            if row.name not in state.layers:
                layer = Layer(self._new_guid(), row.name, row.op, row.sources, module=row.module)
                state.layers[row.name] = layer
            return state.layers[row.name]

        if state.network is None:
            layers = tuple(map(layer_of, builder.rows))
            state.network = Network(self._new_guid(), name, layers, load_ns=self._profile.load_ns)
        plan = builder.build(state.network, layer_of, self._new_guid)
        self.most_rows = max(self.most_rows, len(plan.workloads))


def nanoseconds(microseconds: float) -> int:
    """A time of a profile as a whole number of nanoseconds. Raises for one that cannot be."""
    if not 0 <= microseconds < 4e15:
        raise ValueError(f"{microseconds} is not a time")
    whole = int(microseconds)
    return 1000 * whole + round(1000 * (microseconds - whole))
