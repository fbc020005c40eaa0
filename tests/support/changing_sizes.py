"""Takes one loaded network through a seeded sequence of sizes, on both sides of its guards."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from layertap.runtime.planning.planner import Planner

_FARTHEST = 80


@contextmanager
def plans_made():
    """Collects the plans that are made inside. Those over symbols have `sizes`."""
    plans = []

    def collecting(name):
        method = getattr(Planner, name)

        def collect(*arguments, **options):
            plans.append(method(*arguments, **options))
            return plans[-1]

        return patch.object(Planner, name, collect)

    with collecting("_over_symbols"), collecting("for_shapes"):
        yield plans


def plan_for_each_shape():
    """Inside, no plan is made over symbols."""
    return patch.object(Planner, "_free_sizes", lambda *_: None)


def changed(rng, feed, plans):
    """The feed with one size changed, on all the axes that have it or on one alone.

    The new size is 0, 1, any other, or next to one at which a plan's guard turns.
    """
    axes = [(name, axis) for name, x in feed.items() for axis in range(x.ndim)]
    if not axes:
        return feed
    chosen = name, axis = axes[rng.integers(len(axes))]
    old, alone = feed[name].shape[axis], rng.random() < 0.3

    def shapes_with(size):
        return tuple(
            tuple(
                size if (key, i) == chosen or (n == old and not alone) else n
                for i, n in enumerate(x.shape)
            )
            for key, x in feed.items()
        )

    choices = [0, 1, 2, old + 1, 2 * old, rng.integers(2, 40), rng.integers(2, _FARTHEST)]
    if sizes := next((plan.sizes for plan in plans[::-1] if plan.sizes), None):
        registers = sizes.new_registers()
        admitted = [sizes.admits(shapes_with(n), registers) for n in range(_FARTHEST)]
        turns = [n for n in range(2, _FARTHEST - 1) if admitted[n] != admitted[n + 1]]
        choices += [n + side for n in rng.permutation(turns)[:2] for side in (0, 1)]
    shapes = shapes_with(int(rng.choice(choices)))
    return {
        key: np.resize(x if x.size else np.ones(1, x.dtype), shape)
        for (key, x), shape in zip(feed.items(), shapes, strict=True)
    }
