"""Describes a plan and the sequels that ran after it as the one plan that an inference has."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...pipe import model
from .shared_description import MAX_SYMBOLS


def joined(legs: Sequence[model.Plan], new_guid: Callable[[], int]) -> model.Plan:
    """The rows of all the legs in turn. A symbol's name means the same size in each."""
    symbols: dict[str, None] = {}
    rows: list[model.Workload] = []
    working: Counter[str] = Counter()
    weights: dict[str, int] = {}
    for leg in legs:
        if fits := len(symbols.keys() | leg.symbols) <= MAX_SYMBOLS:
            symbols.update(dict.fromkeys(leg.symbols))
        guids = {row.guid: new_guid() for row in leg.workloads}
        rows += [
            replace(
                row,
                guid=guids[row.guid],
                parent=row.parent and guids[row.parent],
                formulas=row.formulas if fits else None,
            )
            for row in leg.workloads
        ]
        for memory in leg.memory:
            working[memory.backend] += memory.working_bytes
            weights[memory.backend] = max(memory.weight_bytes, weights.get(memory.backend, 0))
    first = legs[0]
    return replace(
        first,
        guid=new_guid(),
        workloads=tuple(rows),
        prepare_ns=sum(leg.prepare_ns or 0 for leg in legs),
        preparation=_summed([leg.preparation for leg in legs if leg.preparation]),
        memory=tuple(model.Memory(name, size, working[name]) for name, size in weights.items()),
        symbols=tuple(symbols),
        input_formulas=first.input_formulas or (first.input_shapes if symbols else ()),
    )


def _summed(preparations: Sequence[model.Preparation]) -> model.Preparation:
    parts: Counter[str] = Counter()
    hits: Counter[str] = Counter()
    misses: Counter[str] = Counter()
    for preparation in preparations:
        parts.update(dict(preparation.parts_ns))
        for cache, found, missed in preparation.caches:
            hits[cache] += found
            misses[cache] += missed
    caches = tuple((cache, hits[cache], misses[cache]) for cache in sorted(hits))
    return model.Preparation(tuple(parts.items()), caches)
