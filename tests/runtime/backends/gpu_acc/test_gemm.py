"""The product kernel's configurations. A GPU runs them all; a CPU, one that uses every feature."""

from dataclasses import replace
from typing import get_args
from unittest import mock

import pytest

from layertap.runtime.backends.gpu_acc import hopper
from layertap.runtime.backends.gpu_acc.devices import Device
from layertap.runtime.backends.gpu_acc.options import TuningLevel
from layertap.runtime.backends.gpu_acc.tiles import Config, Kind, Problem, Tile
from layertap.runtime.backends.gpu_acc.tuning.candidates import by_rule, candidates
from tests.support.opencl import Net

AMPERE = Device("card", "gpu", "driver", 132, 1 << 36, 1 << 34, 48 << 10, 1024, True)
HOPPER = replace(AMPERE, hopper=True)
MODEST = Device("chip", "gpu", "driver", 4, 1 << 30, 1 << 28, 16 << 10, 32, False)
MALI = replace(MODEST, local_bytes=32 << 10, largest_group=512, emulates_local_memory=True)
LARGE = Problem(100_000, 256, 576, 1, 9, 1, 0, 0)


def all_tiles(device, tensor):
    found = candidates(LARGE._replace(tensor=tensor, taps=1), device, TuningLevel.EXHAUSTIVE)
    return list(dict.fromkeys(config.tile for config in found))


def awkward_net(large):
    """A `large` one gives each work-group of a stream several tiles."""
    net = Net()
    x, w = net.random(3, 22, 11, 13), net.weights(138, 11, 3, 3)
    y = net.add_layer("Conv", x, w, net.weights(138), pads=[1, 0, 1, 2], group=2)
    y = net.add_layer("Relu", net.add_layer("Add", y, net.random(3, 138, 11, 13)))
    plain = net.add_layer("MatMul", net.random(20_001 if large else 5, 200), net.weights(200, 288))
    net.giving(net.add_layer("Add", plain, net.random(20_001 if large else 5, 288)))
    return net.giving(y, net.add_layer("MatMul", net.random(2, 3, 5, 777), net.random(3, 777, 9)))


@pytest.mark.parametrize("option", [None, "fast_math", "float16"])
@pytest.mark.parametrize("splits", [1, 3, 12])
def test_every_tile_with_and_without_split_k(checker_with, caplog, option, splits):
    gpu = checker_with(option)
    device, tuner = gpu.backend.device, gpu.backend.context.tuner
    net = awkward_net(device.hopper)
    tensor = bool(option and device.ampere)
    if option == "fast_math" and not tensor:
        pytest.skip("only NVIDIA's GPUs have other tiles for fast math")
    tiles = [Tile(16, 16, 32, 4, 4, slices=8, pipeline_depth=3), all_tiles(MALI, 0)[2]]
    if device.kind != "cpu":
        tiles = [*all_tiles(device, tensor), *all_tiles(AMPERE if tensor else MALI, tensor)]
    for tile in dict.fromkeys(tiles):
        with mock.patch.object(tuner, "choose", return_value=Config(tile, splits)):
            gpu.check(net, 3e-3 if option else 1e-5)
    assert "stands in" not in caplog.text


def test_every_candidate_can_be_written_to_a_file_and_read_back():
    devices = (AMPERE, 0), (AMPERE, 1), (HOPPER, 1), (MALI, 0), (MODEST, 0)
    configs = [Config(tile, 2) for device in devices for tile in all_tiles(*device)]
    assert {config.tile.kind for config in configs} == set(get_args(Kind))
    assert [Config.parse(str(config)) for config in configs] == configs


@pytest.mark.parametrize("device", [MALI, MODEST, replace(MODEST, local_bytes=32 << 10)])
def test_a_small_device_still_has_a_choice_of_tiles(device):
    problems = LARGE, LARGE._replace(n=16), LARGE._replace(m=1)
    assert len({by_rule(problem, device).tile for problem in problems}) > 1
    assert len(all_tiles(device, 0)) > 5


def test_ptx_is_retargeted_for_hopper_or_refused():
    ptx = b".target sm_90, texmode_independent\n.shared .align 1024 .b8 gemm_$_small_ring[16];\n"
    edited = hopper.retargeted(ptx + b"//sm_90a wgmma.fence;", 65536)
    assert edited == ptx.replace(b"90", b"90a").replace(b"16", b"65536") + b"wgmma.fence;"
    with pytest.raises(ValueError, match="target"):
        hopper.retargeted(ptx.replace(b"90", b"100"), 65536)


@pytest.mark.parametrize("device", [AMPERE, MODEST, MALI])
@pytest.mark.parametrize("problem", [LARGE, LARGE._replace(m=1), LARGE._replace(n=4, k=4)])
def test_the_rule_and_the_candidates_fit_the_device(device, problem):
    configs = [by_rule(problem, device), *candidates(problem, device, TuningLevel.NORMAL)]
    assert all(config.tile.is_valid and config.suits(problem, device) for config in configs)


def test_on_hopper_the_rule_takes_tiles_that_fall_evenly_on_the_multiprocessors():
    for m in (4096, 6304):
        problem = Problem(m, 768, 3072, 1, 1, 1, 0, 1, 1)
        tile = by_rule(problem, HOPPER).tile
        assert tile.kind == "stream" and -tile.groups(problem) % 132 < 8
    assert by_rule(problem._replace(taps=9), HOPPER).tile.kind == "warpgroup"
    assert by_rule(problem._replace(m=16), HOPPER).splits > 1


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
        "warpgroup 64x48x32 item=2x12 slices=1 stages=2 splits=1",
        "stream 64x64x32 item=2x16 slices=1 stages=2 splits=1",
        "stream 192x256x32 item=2x64 slices=1 stages=2 splits=1",
        "direct 32x32x32 item=4x4 slices=2 stages=2 splits=1",
        "tensor 32x32x32 item=8x8 slices=1 stages=2 splits=1",
        "scalar 32x32x32 item=4x4 slices=1 stages=2 splits=1\n#define ROWS 0",
    ],
)
def test_a_configuration_that_would_break_the_kernel_is_refused(text):
    with pytest.raises(ValueError, match="not a kernel configuration"):
        Config.parse(text)
