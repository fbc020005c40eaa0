"""A bounded random sample of whole inferences that covers all of the past and favours the present.

An inference's chance of staying falls with the square root of its age. So the latest hundredth of
a history holds a tenth of the samples, and a change of a minute ago shows after a week's running.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ...pipe.model import Column
from .samples import RECORD, TOTALS, Floats, Records, Samples, Setup, Source

MAX_SAMPLES = 8192
_MIN_SAMPLES = 256
_CELLS = 1 << 20
"""Layer times kept for a network, between those two limits on inferences."""
_MIN_SETUPS = 16
_SETUP_ROWS = 1 << 16


@dataclass(slots=True)
class _Shelf:
    """The samples of one setup, in parts that are joined when they are next thinned."""

    setup: Setup
    records: list[Records] = field(default_factory=list)
    layer_ns: list[Floats] = field(default_factory=list)
    draws: list[Floats] = field(default_factory=list)

    def keep(self, which: slice | np.ndarray) -> None:
        self.records = [np.concatenate(self.records)[which]]
        self.layer_ns = [np.concatenate(self.layer_ns)[which]]
        self.draws = [np.concatenate(self.draws)[which]]

    def scores(self, newest: int) -> Floats:
        """The lowest stay. A draw is made once, so thinning twice is like thinning once."""
        age = newest - np.concatenate([part["position"] for part in self.records])
        scores: Floats = np.concatenate(self.draws) * np.sqrt(np.maximum(age, 0) + 1)
        return scores


class Reservoir:
    """Records come in with running totals, and go out with the sums between samples."""

    def __init__(self) -> None:
        self._shelves: dict[int, _Shelf] = {}
        self._ids: dict[Setup, int] = {}
        self._next_id = self._size = self._widest = self._newest = 0
        self._random = np.random.default_rng(0)  # the same capture gives the same answer

    def __contains__(self, setup_id: int) -> bool:
        """A setup goes with its last sample."""
        return setup_id in self._shelves

    def setup(self, setup_id: int) -> Setup:
        return self._shelves[setup_id].setup

    def enrol(self, setup: Setup) -> int:
        """The number by which a setup is known here. `add` must follow."""
        setup_id = self._ids.setdefault(setup, self._next_id)
        if setup_id == self._next_id:
            self._shelves[setup_id] = _Shelf(setup)
            self._next_id += 1
            self._widest = max(self._widest, len(setup.rows))
        return setup_id

    def add(self, setup_id: int, records: Records, layer_ns: Column) -> None:
        shelf = self._shelves[setup_id]
        records["setup"] = setup_id
        shelf.records.append(records)
        shelf.layer_ns.append(np.maximum(layer_ns, 0).astype(np.float32))
        shelf.draws.append(self._random.random(len(records)))
        self._size += len(records)
        self._newest = int(records["position"].max(initial=self._newest))
        width = max(self._widest, 1)
        samples = min(max(_CELLS // width, _MIN_SAMPLES), MAX_SAMPLES)
        setups = max(_SETUP_ROWS // width, _MIN_SETUPS)
        if self._size > samples * 1.5 or len(self._shelves) > setups * 1.5:
            self._thin(samples, setups)
        elif len(shelf.records) > _MIN_SAMPLES:
            shelf.keep(slice(None))

    def source_ids(self) -> set[int]:
        parts = (part for shelf in self._shelves.values() for part in shelf.records)
        return {source for part in parts for source in part["source"].tolist()}

    def samples(self, sources: Mapping[int, Source]) -> Samples:
        """A copy that later additions leave alone."""
        for shelf in self._shelves.values():
            shelf.keep(slice(None))
            shelf.records[0]["slot"] = np.arange(len(shelf.records[0]))
        parts = [shelf.records[0] for shelf in self._shelves.values()]
        records = np.concatenate([np.empty(0, RECORD), *parts])
        records = records[np.lexsort((records["count"], records["source"]))]
        continues = np.diff(records["source"]) == 0
        for name in TOTALS:
            records[name][1:] -= records[name][:-1] * continues
        setups = {i: shelf.setup for i, shelf in self._shelves.items()}
        matrices = {i: shelf.layer_ns[0] for i, shelf in self._shelves.items()}
        return Samples(records, setups, sources, matrices)

    def _thin(self, samples: int, setups: int) -> None:
        scores = {i: shelf.scores(self._newest) for i, shelf in self._shelves.items()}
        every = np.concatenate(list(scores.values()))
        limit = np.partition(every, samples)[samples] if len(every) > samples else np.inf
        sizes = {i: int((mine < limit).sum()) for i, mine in scores.items()}
        commonest = sorted(sizes, key=lambda i: (-sizes[i], -i))[:setups]
        self._shelves = {i: self._shelves[i] for i in commonest if sizes[i]}
        for i, shelf in self._shelves.items():
            shelf.keep(scores[i] < limit)
        self._ids = {shelf.setup: i for i, shelf in self._shelves.items()}
        self._size = sum(sizes[i] for i in self._shelves)
