"""The sizes of samples as a matrix, in the same columns whichever way a source describes them."""

from collections.abc import Hashable, Mapping

import numpy as np

from ...pipe.model.facts import size_fact
from ...pipe.statistics import RowCosts
from .samples import Floats, Samples

ELEMENTS = "input elements"

Sizes = Mapping[Hashable, Floats]
"""A column for each size that all samples have: `ELEMENTS`, each (input, axis), and each symbol."""


def sizes_of(samples: Samples) -> Sizes:
    """Return each sample's input dimensions and symbols. An unknown size counts as 0."""
    columns: dict[Hashable, Floats] = {}
    shared: set[Hashable] | None = None
    for mine in samples.groups("setup").values():
        own = _sizes_of_setup(samples[mine])
        shared = set(own) if shared is None else shared & set(own)
        for key, values in own.items():
            if key not in columns:
                columns[key] = np.zeros(len(samples))
            columns[key][mine] = values
    return {key: column for key, column in columns.items() if key in (shared or ())}


def input_sizes_of(samples: Samples) -> Sizes:
    """Return `sizes_of` without the symbols, which may stand for sizes inside the model."""
    sizes = sizes_of(samples).items()
    return {key: column for key, column in sizes if key == ELEMENTS or isinstance(key, tuple)}


def log_sizes(*sides: Sizes) -> list[Floats]:
    """Return, for each side, the logarithms of the sizes that all sides have, as [samples, sizes].

    Two exports of a model may not list the same inputs. Their totals of elements then count only
    if they have no input in common.
    """
    keys = [key for key in sides[0] if all(key in side for side in sides)]
    dimensions = [{key for key in side if isinstance(key, tuple)} for side in sides]
    if any(each != dimensions[0] for each in dimensions) and dimensions[0].intersection(keys):
        keys.remove(ELEMENTS)
    joined = {key: np.concatenate([side[key] for side in sides]) for key in keys}
    distinct = {column.tobytes(): column for column in joined.values()}
    matrix = np.log(np.column_stack(list(distinct.values())).clip(1))
    return np.split(matrix, np.cumsum([len(side[ELEMENTS]) for side in sides[:-1]], dtype=int))


def work_of(samples: Samples, sizes: Sizes) -> Floats:
    """Return each inference's amount of work, which follows from its sizes and not from timing.

    It is the FLOPs plus the bytes of all rows. Where those are unknown it is the input elements,
    or the largest symbol if that is more, as the length of a cache may be.
    """
    work = np.empty(len(samples))
    for setup_id, mine in samples.groups("setup").items():
        setup, runs = samples.setups[setup_id], samples[mine]
        work[mine] = setup.flops.total(runs) + setup.bytes.total(runs)
    if (work > 0).all():
        return work
    symbols = [x for key, x in sizes.items() if isinstance(key, str) and key != ELEMENTS]
    return np.asarray(np.max([sizes[ELEMENTS], *symbols], axis=0).clip(1))


def _sizes_of_setup(samples: Samples) -> dict[Hashable, Floats]:
    setup = samples.setups[int(samples.column("setup")[0])]
    places = [(name, axis) for name, shape in setup.input_shapes for axis in range(len(shape))]
    formulas = RowCosts.of_formulas([size for _, shape in setup.input_shapes for size in shape])
    dimensions = np.nan_to_num(formulas.each(samples)).clip(0)
    elements, first = np.zeros(len(samples)), 0
    for _, shape in setup.input_shapes:
        elements += dimensions[:, first : first + len(shape)].prod(axis=1)
        first += len(shape)
    return {
        **dict(zip(places, dimensions.T, strict=True)),
        **{name: samples.fact(size_fact(name)).clip(0).astype(float) for name in setup.symbols},
        ELEMENTS: elements,
    }
