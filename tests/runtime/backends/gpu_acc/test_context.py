"""ClBackendContext, the choice of device, and loads that fail."""

import dataclasses
from unittest import mock

import pyopencl as cl
import pytest

from layertap.errors import BackendError, ConfigurationError
from layertap.runtime import CreationOptions, Runtime
from layertap.runtime.backends import BackendSettings
from layertap.runtime.backends.gpu_acc import GpuAcc, devices, programs
from layertap.runtime.backends.gpu_acc.commands import Queues
from layertap.runtime.backends.gpu_acc.options import TuningLevel
from tests.support.networks import assert_close
from tests.support.opencl import dense_net, gpu_runtime, load, need_device, settings


def context_of(runtime):
    return runtime.device_spec.backend("GpuAcc").context


def test_it_follows_networks_and_frees_everything_with_the_last():
    net = dense_net()
    with gpu_runtime() as runtime:
        first, second, context = load(runtime, net), load(runtime, net), context_of(runtime)
        handle = runtime.create_working_mem_handle(first)
        runtime.execute(handle, net.feed)
        assert context.network_ids == {first, second}
        both = context.memory.used_bytes
        runtime.unload_network(first)
        assert context.network_ids == {second}
        assert 0 < context.memory.used_bytes < both and context.programs.built
        assert_close(runtime.enqueue_workload(second, net.feed).values(), net.expected())
        runtime.unload_network(second)
        assert not (context.network_ids or context.memory.used_bytes or context.programs.built)
        assert_close(
            runtime.enqueue_workload(load(runtime, net), net.feed).values(), net.expected()
        )


def test_queues_are_drained_while_the_memory_is_still_there():
    with gpu_runtime() as runtime:
        network, held = load(runtime, dense_net()), []
        runtime.enqueue_workload(network, dense_net().feed)
        memory = context_of(runtime).memory
        loaded = memory.used_bytes
        with mock.patch.object(Queues, "drain", lambda _: held.append(memory.used_bytes)):
            runtime.unload_network(network)
        assert held == [loaded]


@pytest.mark.parametrize(
    ("sizes", "what"), [((1, 600, 600), "weights"), ((9000, 40, 4), "working")]
)
def test_running_out_of_memory_fails_that_load_alone(sizes, what):
    with gpu_runtime(memory_limit=1 << 20) as runtime:
        with pytest.raises(BackendError, match=f"out of device memory.* bytes for {what}"):
            load(runtime, dense_net(*sizes))
        context, net = context_of(runtime), dense_net()
        assert not (context.network_ids or context.memory.used_bytes)
        assert_close(
            runtime.enqueue_workload(load(runtime, net), net.feed).values(), net.expected()
        )


def test_the_drivers_own_refusal_of_memory_is_reported_too(gpu):
    memory, device = gpu.backend.context.memory, gpu.backend.device
    boundless = dataclasses.replace(device, largest_buffer_bytes=1 << 60)
    with (
        mock.patch.multiple(memory, _device=boundless, _limit_bytes=1 << 60, used_bytes=0),
        pytest.raises(BackendError, match=r"out of device memory.*failed"),
    ):
        memory.allocate(1 << 50, "a test")


def test_a_build_failure_shows_the_compilers_log():
    read = programs._read
    with (
        mock.patch.object(
            programs, "_read", lambda name: read(name) + "\nbogus_t x;\n" * (name == "gemm")
        ),
        gpu_runtime() as runtime,
        pytest.raises(BackendError, match=r"(?s)could not build gemm\.cl.*error.*bogus_t"),
    ):
        load(runtime, dense_net())


class Lender:
    def __init__(self):
        self.lent, self.cl_context = [], None

    def allocate(self, size, alignment):
        ours = self.cl_context and cl.Buffer(self.cl_context, cl.mem_flags.READ_WRITE, size)
        self.lent.append(ours or bytearray(size))
        return self.lent[-1]

    def free(self, buffer):
        self.lent.remove(buffer)


def test_a_custom_allocator_lends_the_working_memory():
    lender, net = Lender(), dense_net()
    options = CreationOptions(backend_options=settings(), custom_allocators={"GpuAcc": lender})
    with Runtime(options) as runtime:
        with pytest.raises(BackendError, match="custom allocator did not give a buffer"):
            load(runtime, net)
        lender.cl_context = context_of(runtime).cl_context
        assert_close(
            runtime.enqueue_workload(load(runtime, net), net.feed).values(), net.expected()
        )
        assert len(lender.lent) == 1
    assert not lender.lent


def test_a_device_is_chosen_by_type_or_name_and_never_by_position():
    real = need_device()
    names = {"Fast Card": "gpu", "Fast Card 2": "gpu", "Chip: x": "cpu"}
    listed = [dataclasses.replace(real, name=name, kind=kind) for name, kind in names.items()]
    with mock.patch.object(devices, "list_devices", return_value=listed):
        chosen = [
            devices.choose_device(x).name for x in (None, "CPU", "gpu:1", "card 2", "chip: x")
        ]
    assert chosen == ["Fast Card", "Chip: x", "Fast Card 2", "Fast Card 2", "Chip: x"]
    reason = GpuAcc(BackendSettings(options={"device": "abacus"})).unavailable()
    assert "'abacus'" in reason and real.name in reason


def test_options_may_be_spelt_as_arm_nn_and_onnxruntime_spell_them():
    given = {"tuning_level": 3, "fast_math": "True", "sample_every": "8", "device": None}
    options = GpuAcc(BackendSettings(options=given)).options
    assert (options.tuning_level, options.fast_math) == (TuningLevel.EXHAUSTIVE, True)
    assert options.sample_every == 8


@pytest.mark.parametrize(
    "option",
    [{"tuning_level": "best"}, {"fast_math": "maybe"}, {"sample_every": 0}, {"device": 0},
     {"tuning_file": 3}, {"heuristics_file": ""}, {"memory_limit": 1.5}, {"speed": 1}],
)  # fmt: skip
def test_a_bad_option_is_named(option):
    with pytest.raises(ConfigurationError, match=next(iter(option))):
        GpuAcc(BackendSettings(options=option))
