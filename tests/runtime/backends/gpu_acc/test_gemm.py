"""The product kernel's configurations. A GPU runs them all; a CPU, one that uses every feature."""

from unittest import mock

import pytest

from layertap.runtime.backends.gpu_acc.devices import Device
from layertap.runtime.backends.gpu_acc.options import TuningLevel
from layertap.runtime.backends.gpu_acc.tiles import FALLBACK_TILE, Config, Problem, Tile
from layertap.runtime.backends.gpu_acc.tuning.candidates import by_rule, candidates
from tests.support.opencl import Net, dense_net

AMPERE = Device("card", "gpu", "driver", 132, 1 << 36, 1 << 34, 48 << 10, 1024, True)
MODEST = Device("chip", "gpu", "driver", 4, 1 << 30, 1 << 28, 16 << 10, 128, False)
LARGE = Problem(100_000, 256, 576, 1, 9, 1, 0, 0)


def all_tiles(device):
    problems = [LARGE._replace(tensor=tensor) for tensor in range(1 + device.ampere)]
    found = (c.tile for p in problems for c in candidates(p, device, TuningLevel.EXHAUSTIVE))
    return list(dict.fromkeys(found))


def awkward_net():
    net = Net()
    x, w = net.random(3, 22, 11, 13), net.weights(138, 11, 3, 3)
    y = net.add_layer("Conv", x, w, net.weights(138), pads=[1, 0, 1, 2], group=2)
    y = net.add_layer("Relu", net.add_layer("Add", y, net.random(3, 138, 11, 13)))
    return net.giving(y, net.add_layer("MatMul", net.random(2, 3, 5, 777), net.random(3, 777, 9)))


def test_every_tile_with_and_without_split_k(gpu):
    device, net = gpu.backend.device, awkward_net()
    sliced_and_deep = Tile(16, 16, 32, 4, 4, slices=8, pipeline_depth=3)
    for tile in [sliced_and_deep] if device.kind == "cpu" else all_tiles(device):
        for splits in (1, 3):
            with mock.patch.object(
                gpu.backend.context.tuner, "choose", return_value=Config(tile, splits)
            ):
                gpu.check(net, 2e-3 if tile.tensor else 1e-5)


def test_a_kernel_that_allows_only_small_groups_gives_way_to_the_smallest_tile(gpu):
    programs, net = gpu.backend.context.programs, dense_net()
    with mock.patch.object(programs, "largest_group", return_value=FALLBACK_TILE.items):
        gpu.check(net)
    assert FALLBACK_TILE.program(gpu.backend.device, False) in programs.built


def test_every_candidate_can_be_written_to_a_file_and_read_back():
    configs = [Config(tile, 2) for tile in all_tiles(AMPERE)]
    assert {config.tile.tensor for config in configs} == {False, True}
    assert [Config.parse(str(config)) for config in configs] == configs


@pytest.mark.parametrize("device", [AMPERE, MODEST])
@pytest.mark.parametrize("problem", [LARGE, LARGE._replace(m=1), LARGE._replace(n=4, k=4)])
def test_the_rule_and_the_candidates_fit_the_device(device, problem):
    configs = [by_rule(problem, device), *candidates(problem, device, TuningLevel.NORMAL)]
    assert all(config.tile.is_valid and config.suits(problem, device) for config in configs)


def test_the_rule_splits_a_deep_product_that_would_leave_the_device_idle():
    assert by_rule(Problem(49, 512, 4608, 1, 9, 1, 0, 0), AMPERE).splits > 1
    assert by_rule(LARGE, AMPERE).splits == 1


@pytest.mark.parametrize(
    "text",
    [
        "scalar 48x32x32 item=4x4 slices=1 stages=2 splits=1",
        "scalar 32x32x32 item=4x2 slices=1 stages=2 splits=1",
        "scalar 32x32x32 item=4x4 slices=16 stages=2 splits=1",
        "scalar 32x32x32 item=4x4 slices=1 stages=1 splits=1",
        "scalar 32x32x32 item=4x4 slices=1 stages=2 splits=0",
        "scalar 4x4x64 item=4x4 slices=1 stages=2 splits=1",
        "tensor 32x32x32 item=8x8 slices=1 stages=2 splits=1",
        "scalar 32x32x32 item=4x4 slices=1 stages=2 splits=1\n#define ROWS 0",
    ],
)
def test_a_configuration_that_would_break_the_kernel_is_refused(text):
    with pytest.raises(ValueError, match="not a kernel configuration"):
        Config.parse(text)
