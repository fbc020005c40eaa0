"""The fitted time of an inference against its size, for charts."""

import numpy as np

from .history.samples import Floats, Samples
from .history.sizes import log_sizes, sizes_of
from .statistics.cost_model import CostModel


def expected_ns(samples: Samples, times_ns: Floats | None = None) -> Floats:
    """Return what each sample is expected to take, going by all of its sizes.

    `times_ns` are the times to fit, as [samples] or [samples, rows]. The default is each call's
    time without its inputs and planning. Sorted by a size, the result is the curve to draw.
    """
    times = np.asarray(samples.run_ns() if times_ns is None else times_ns, float)
    if not len(samples):
        return times
    (sizes,) = log_sizes(sizes_of(samples))
    model = CostModel.fit(sizes, np.log(times.reshape(len(samples), -1).clip(1)))
    return np.exp(model.log_ns(sizes)).reshape(times.shape)
