"""A bounded random sample of whole inferences that covers all of the past and favours the present.

An inference's chance of staying falls with the square root of its age. So the latest hundredth of
a history holds a tenth of the samples, and a change of a minute ago shows after a week's running.
Inferences that were timed only as a whole have as much room again, so they displace no others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ...pipe.model import NOT_MEASURED, Column, Inferences
from ...pipe.model.inferences import symbol_values
from .fact_columns import FactTable, padded
from .samples import RECORD, TOTALS, Floats, Records, Samples
from .setups import Setup, SizedSetup, Source

MAX_SAMPLES = 8192
_MIN_SAMPLES = 256
_SLACK = 1.125
"""How far past a limit the sample grows between downsamplings. Its memory swings by as much."""
_MAX_LAYER_TIMES = 1 << 20
"""The layer times kept for a network. It sets the number of samples, within the limits above."""
_LAYER_TIMES_PER_FACT = 4
_MIN_SETUPS = 16
_MAX_SETUP_ROWS = 1 << 16


@dataclass(frozen=True, slots=True)
class Block:
    """Inferences of one setup, with all that is kept of them."""

    records: Records
    layer_ns: Floats
    calls: Floats | None
    sizes: Column
    """[inferences, symbols]"""
    facts: Column
    """[facts, inferences], as `FactTable.values` gives them."""
    totals: Column
    """The running sums of `FactTable.addends`."""

    @classmethod
    def of(cls, runs: Inferences, records: Records, facts: Column, totals: Column) -> "Block":
        layer_ns = np.maximum(runs.layer_ns, 0).astype(np.float32)
        calls = None if runs.layer_calls is None else runs.layer_calls.clip(0).astype(np.float32)
        return cls(records, layer_ns, calls, symbol_values(runs), facts, totals)

    @classmethod
    def joined(cls, parts: Sequence["Block"]) -> "Block":
        """Concatenate blocks, which are in the order in which they were made."""
        if len(parts) == 1:
            return parts[0]
        calls = None
        if any(part.calls is not None for part in parts):
            calls = np.vstack(
                [np.ones_like(p.layer_ns) if p.calls is None else p.calls for p in parts]
            )
        return cls(
            # As plain bytes: numpy would copy a structured array field by field.
            np.concatenate([part.records.view(np.uint8) for part in parts]).view(RECORD),
            np.concatenate([part.layer_ns for part in parts]),
            calls,
            np.concatenate([part.sizes for part in parts]),
            np.hstack([padded(part.facts, len(parts[-1].facts), NOT_MEASURED) for part in parts]),
            np.hstack([padded(part.totals, len(parts[-1].totals), 0) for part in parts]),
        )

    def select(self, mask: NDArray[np.bool_]) -> "Block":
        """Return a copy of the inferences that the mask selects."""
        which = np.flatnonzero(mask)
        return Block(
            self.records.take(which),
            self.layer_ns.take(which, axis=0),
            None if self.calls is None else self.calls.take(which, axis=0),
            self.sizes.take(which, axis=0),
            self.facts.take(which, axis=1),
            self.totals.take(which, axis=1),
        )


@dataclass(slots=True)
class _SetupSamples:
    """The samples of one setup, in parts that are concatenated when next needed."""

    setup: Setup
    parts: list[Block] = field(default_factory=list)
    draws: list[Floats] = field(default_factory=list)

    def whole(self) -> Block:
        self.parts, self.draws = [Block.joined(self.parts)], [np.concatenate(self.draws)]
        return self.parts[0]

    def keep(self, mask: NDArray[np.bool_]) -> None:
        masks = np.split(mask, np.cumsum([len(draws) for draws in self.draws[:-1]], dtype=int))
        self.parts = [Block.joined(list(map(Block.select, self.parts, masks)))]
        self.draws = [np.concatenate(self.draws)[mask]]

    def scores(self, newest: int) -> Floats:
        """Return each sample's eviction score; the lowest scores are kept.

        A sample's random draw is made once, so downsampling twice equals downsampling once.
        """
        age = newest - np.concatenate([part.records["position"] for part in self.parts])
        scores: Floats = np.concatenate(self.draws) * np.sqrt(np.maximum(age, 0) + 1)
        return scores

    def untimed(self) -> NDArray[np.bool_]:
        return np.concatenate([part.records["untimed"] for part in self.parts])


class Reservoir:
    """A bounded sample of one network's inferences.

    Blocks are added with running totals, and are returned with the sums since the sample before.
    """

    def __init__(self) -> None:
        self._by_setup: dict[int, _SetupSamples] = {}
        self._ids: dict[Setup, int] = {}
        self._next_id = self._widest = self._most_facts = self._newest = 0
        self._sizes = np.zeros(2, np.int64)
        """How many samples are timed, and how many untimed."""
        self._random = np.random.default_rng(0)  # the same capture gives the same answer

    def __contains__(self, setup_id: int) -> bool:
        """Whether a setup is still known. It is forgotten when its last sample is evicted."""
        return setup_id in self._by_setup

    def setup(self, setup_id: int) -> Setup:
        return self._by_setup[setup_id].setup

    def register(self, setup: Setup) -> int:
        """Return the id of a setup, assigning one if it is new. A call of `add` must follow."""
        setup_id = self._ids.setdefault(setup, self._next_id)
        if setup_id == self._next_id:
            self._by_setup[setup_id] = _SetupSamples(setup)
            self._next_id += 1
            self._widest = max(self._widest, len(setup.rows))
        return setup_id

    def add(self, setup_id: int, block: Block) -> None:
        """Add inferences of one setup, and downsample once a limit's slack is used up."""
        stored, records = self._by_setup[setup_id], block.records
        records["setup"] = setup_id
        stored.parts.append(block)
        stored.draws.append(self._random.random(len(records)))
        self._sizes += np.bincount(records["untimed"], minlength=2)
        self._newest = int(records["position"].max(initial=self._newest))
        self._most_facts = max(self._most_facts, len(block.facts) + block.sizes.shape[1])
        width = max(self._widest, _LAYER_TIMES_PER_FACT * self._most_facts, 1)
        samples = min(max(_MAX_LAYER_TIMES // width, _MIN_SAMPLES), MAX_SAMPLES)
        setups = max(_MAX_SETUP_ROWS // max(self._widest, 1), _MIN_SETUPS)
        if self._sizes.max() > samples * _SLACK or len(self._by_setup) > setups * _SLACK:
            self._downsample(samples, setups)
        elif len(stored.parts) > _MIN_SAMPLES:
            stored.whole()

    def source_ids(self) -> set[int]:
        parts = (part for stored in self._by_setup.values() for part in stored.parts)
        return {source for part in parts for source in part.records["source"].tolist()}

    def samples(self, sources: Mapping[int, Source], table: FactTable, untimed: bool) -> Samples:
        """Return a snapshot, with or without the `untimed`, which later additions do not change."""
        blocks = {i: stored.whole() for i, stored in self._by_setup.items()}
        if not untimed:
            blocks = {i: block.select(~block.records["untimed"]) for i, block in blocks.items()}
            blocks = {i: block for i, block in blocks.items() if len(block.records)}
        setups = {i: self._by_setup[i].setup for i in blocks}
        shapes: dict[SizedSetup, int] = {}
        for i, block in blocks.items():
            sized = (SizedSetup(setups[i], tuple(values)) for values in block.sizes.tolist())
            block.records["shape"] = (
                [shapes.setdefault(shape, len(shapes)) for shape in sized]
                if setups[i].symbols
                else shapes.setdefault(SizedSetup(setups[i]), len(shapes))
            )
            block.records["slot"] = np.arange(len(block.records))
        records = np.concatenate([np.empty(0, RECORD), *(b.records for b in blocks.values())])
        order = np.lexsort((records["count"], records["source"]))
        records = records[order]
        records["index"] = np.arange(len(records))

        def gathered(matrices: list[Column], rows: int, absent: int) -> Column:
            whole = [np.empty((rows, 0), np.int64), *(padded(m, rows, absent) for m in matrices)]
            return np.hstack(whole).take(order, axis=1)

        facts = gathered([b.facts for b in blocks.values()], len(table.rows), NOT_MEASURED)
        totals = gathered([b.totals for b in blocks.values()], 2 * len(table.summed), 0)
        continues = np.diff(records["source"]) == 0
        for column in (*(records[name] for name in TOTALS), *totals):
            column[1:] -= column[:-1] * continues
        return Samples(
            records,
            setups,
            dict(enumerate(shapes)),
            sources,
            matrices={i: block.layer_ns for i, block in blocks.items()},
            calls={i: block.calls for i, block in blocks.items() if block.calls is not None},
            facts=dict(zip(table.rows, facts, strict=True)),
            totals={fact: totals[2 * n : 2 * n + 2] for n, fact in enumerate(table.summed)},
        )

    def _downsample(self, samples: int, setups: int) -> None:
        """Keep at most `samples` samples of each kind, of at most the `setups` commonest setups."""
        scores = np.concatenate([stored.scores(self._newest) for stored in self._by_setup.values()])
        kinds = {i: stored.untimed() for i, stored in self._by_setup.items()}
        untimed, kept = np.concatenate(list(kinds.values())), np.ones(len(scores), bool)
        for kind in untimed, ~untimed:
            if len(mine := scores[kind]) > samples:
                kept[kind] = mine < np.partition(mine, samples)[samples]
        stops = np.cumsum([len(mine) for mine in kinds.values()])
        masks = dict(zip(kinds, np.split(kept, stops[:-1]), strict=True))
        sizes = {i: np.bincount(kinds[i][mask], minlength=2) for i, mask in masks.items()}
        commonest = sorted(sizes, key=lambda i: (-sizes[i].sum(), -i))[:setups]
        self._by_setup = {i: self._by_setup[i] for i in sorted(commonest) if sizes[i].any()}
        for i, stored in self._by_setup.items():
            stored.keep(masks[i])
        self._ids = {stored.setup: i for i, stored in self._by_setup.items()}
        self._sizes = sum((sizes[i] for i in self._by_setup), np.zeros(2, np.int64))
