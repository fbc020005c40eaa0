"""The `onnx` package's node tests. docs/models.md lists the ones that fail."""

import re

from tests.support.node_cases import all_cases, failure, is_ordinary

KNOWN_FAILURES = re.compile(
    r"bernoulli|image_decoder|logsoftmax_small_log_probability|sce_small_loss.*expanded"
    r"|causal_fp16_expanded"
    r"|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)


def test_at_least_97_percent_pass_and_the_rest_are_known():
    cases = [case for case in all_cases() if is_ordinary(case)]
    failures = {x.name: why for x in cases if (why := failure(x, ["CpuAcc", "CpuRef"]))}
    assert {name: why for name, why in failures.items() if not KNOWN_FAILURES.search(name)} == {}
    assert len(cases) > 1500
    assert len(failures) <= 0.03 * len(cases)
