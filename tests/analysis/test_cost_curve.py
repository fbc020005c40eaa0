import numpy as np
import pytest

from layertap.analysis.cost_curve import expected_ns
from layertap.pipe.fixed_shapes import FixedShapes
from layertap.pipe.model.facts import size_fact
from tests.support import batches
from tests.support.incidents import history_of


@pytest.mark.parametrize("convert", [lambda batch: batch, FixedShapes().convert])
def test_constant_linear_and_quadratic_costs_are_learnt_despite_stalls(convert):
    random = np.random.default_rng(0)
    n = random.integers(4, 200, 600)
    true_ns = np.column_stack([np.full(600, 5000), 3000 + 900 * n, 1000 + 20 * n**2])
    stalls_ns = (random.random(true_ns.shape) < 0.1) * 4e6
    times_ns = true_ns * random.lognormal(0, 0.03, true_ns.shape) + stalls_ns
    runs = batches.inferences(batches.symbolic_plan(), times_ns, facts={size_fact("n"): n})
    samples = history_of([convert(batches.batch(runs))]).snapshot().networks[0].samples
    errors = np.abs(expected_ns(samples, samples.layer_ns()) / true_ns - 1)
    assert np.quantile(errors, 0.95) < 0.06
    assert np.median(np.abs(expected_ns(samples) / true_ns.sum(axis=1) - 1)) < 0.04
