"""The `onnx` package's node tests. docs/reference/models.md lists the ones that fail."""

import re

from tests.support.node_cases import all_cases, failure

KNOWN_FAILURES = re.compile(
    r"bernoulli|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)


def test_at_least_99_percent_pass_and_the_rest_are_known():
    cases = all_cases()
    failures = {x.name: why for x in cases if (why := failure(x, ["CpuAcc", "CpuRef"]))}
    assert {name: why for name, why in failures.items() if not KNOWN_FAILURES.search(name)} == {}
    assert len(cases) > 1500
    assert len(failures) <= 0.01 * len(cases)
