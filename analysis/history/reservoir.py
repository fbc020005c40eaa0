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
_MAX_LAYER_TIMES = 1 << 20
"""The layer times kept for a network. It sets the number of samples, within the limits above."""
_MIN_SETUPS = 16
_MAX_SETUP_ROWS = 1 << 16


@dataclass(slots=True)
class _SetupSamples:
    """The samples of one setup, in parts that are concatenated at the next `keep`."""

    setup: Setup
    records: list[Records] = field(default_factory=list)
    layer_ns: list[Floats] = field(default_factory=list)
    draws: list[Floats] = field(default_factory=list)

    def keep(self, which: slice | np.ndarray) -> None:
        """Concatenate the parts, and keep only the selected samples."""
        self.records = [np.concatenate(self.records)[which]]
        self.layer_ns = [np.concatenate(self.layer_ns)[which]]
        self.draws = [np.concatenate(self.draws)[which]]

    def scores(self, newest: int) -> Floats:
        """Return each sample's eviction score; the lowest scores are kept.

        A sample's random draw is made once, so downsampling twice equals downsampling once.
        """
        age = newest - np.concatenate([part["position"] for part in self.records])
        scores: Floats = np.concatenate(self.draws) * np.sqrt(np.maximum(age, 0) + 1)
        return scores


class Reservoir:
    """A bounded sample of one network's inferences.

    Records are added with running `TOTALS`, and are returned with the sums since the sample before.
    """

    def __init__(self) -> None:
        self._by_setup: dict[int, _SetupSamples] = {}
        self._ids: dict[Setup, int] = {}
        self._next_id = self._size = self._widest = self._newest = 0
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

    def add(self, setup_id: int, records: Records, layer_ns: Column) -> None:
        """Add inferences of one setup, and downsample once 1.5 times over a limit."""
        stored = self._by_setup[setup_id]
        records["setup"] = setup_id
        stored.records.append(records)
        stored.layer_ns.append(np.maximum(layer_ns, 0).astype(np.float32))
        stored.draws.append(self._random.random(len(records)))
        self._size += len(records)
        self._newest = int(records["position"].max(initial=self._newest))
        width = max(self._widest, 1)
        samples = min(max(_MAX_LAYER_TIMES // width, _MIN_SAMPLES), MAX_SAMPLES)
        setups = max(_MAX_SETUP_ROWS // width, _MIN_SETUPS)
        if self._size > samples * 1.5 or len(self._by_setup) > setups * 1.5:
            self._downsample(samples, setups)
        elif len(stored.records) > _MIN_SAMPLES:
            stored.keep(slice(None))

    def source_ids(self) -> set[int]:
        parts = (part for stored in self._by_setup.values() for part in stored.records)
        return {source for part in parts for source in part["source"].tolist()}

    def samples(self, sources: Mapping[int, Source]) -> Samples:
        """Return a snapshot of the samples, which later additions do not change."""
        for stored in self._by_setup.values():
            stored.keep(slice(None))
            stored.records[0]["slot"] = np.arange(len(stored.records[0]))
        parts = [stored.records[0] for stored in self._by_setup.values()]
        records = np.concatenate([np.empty(0, RECORD), *parts])
        records = records[np.lexsort((records["count"], records["source"]))]
        continues = np.diff(records["source"]) == 0
        for name in TOTALS:
            records[name][1:] -= records[name][:-1] * continues
        setups = {i: stored.setup for i, stored in self._by_setup.items()}
        matrices = {i: stored.layer_ns[0] for i, stored in self._by_setup.items()}
        return Samples(records, setups, sources, matrices)

    def _downsample(self, samples: int, setups: int) -> None:
        """Keep at most `samples` samples, of at most the `setups` commonest setups."""
        scores = {i: stored.scores(self._newest) for i, stored in self._by_setup.items()}
        every = np.concatenate(list(scores.values()))
        limit = np.partition(every, samples)[samples] if len(every) > samples else np.inf
        sizes = {i: int((mine < limit).sum()) for i, mine in scores.items()}
        commonest = sorted(sizes, key=lambda i: (-sizes[i], -i))[:setups]
        self._by_setup = {i: self._by_setup[i] for i in commonest if sizes[i]}
        for i, stored in self._by_setup.items():
            stored.keep(scores[i] < limit)
        self._ids = {stored.setup: i for i, stored in self._by_setup.items()}
        self._size = sum(sizes[i] for i in self._by_setup)
