"""GpuAcc on whatever OpenCL device there is, checked against onnxruntime and guard pages."""

import contextlib
import dataclasses
from pathlib import Path
from unittest import mock

import numpy as np
from onnx import helper, numpy_helper

from layertap.runtime import CreationOptions, Graph, InferenceSession, Runtime, optimize
from layertap.runtime.backends.gpu_acc import GpuAcc, backend

from .guard_pages import guarded
from .networks import assert_close, by_onnxruntime
from .outside import missing

OCLGRIND = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")


def need_device():
    gpu = GpuAcc()
    return missing(reason) if (reason := gpu.unavailable()) else gpu.device


def settings(**options):
    """Never the tuning file of whoever runs the tests."""
    need_device()
    return {"GpuAcc": {"tuning_file": False, **options}}


def gpu_runtime(**options):
    return Runtime(CreationOptions(backend_options=settings(**options)))


@contextlib.contextmanager
def reporting(**limits):
    """The real device, with some of the properties of another."""
    device = dataclasses.replace(need_device(), **limits)
    with mock.patch.object(backend, "choose_device", return_value=device):
        yield device


def gpu_session(model, profiling=None, backends=("GpuAcc",), **options):
    return InferenceSession(
        model, backends=backends, profiling=profiling, backend_options=settings(**options)
    )


def load(runtime, graph, backends=("GpuAcc",)):
    return runtime.load_network(optimize(graph, backends, runtime.device_spec))


class Net(Graph):
    """A graph that draws its own inputs and weights."""

    def __init__(self, **fields):
        super().__init__(**fields)
        self.feed, self.rng = {}, np.random.default_rng(0)

    def weights(self, *shape, scale=1.0):
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def given(self, value):
        name = self.add_input(f"x{len(self.feed)}", value.shape, value.dtype)
        self.feed[name] = value
        return name

    def random(self, *shape):
        return self.given(np.asarray(self.weights(*shape)))

    def giving(self, *tensors):
        for tensor in tensors:
            self.add_output(tensor)
        return self

    def as_onnx(self):
        nodes = [
            helper.make_node(x.op, x.inputs, x.outputs, x.name, **x.attributes) for x in self.layers
        ]
        inputs = [
            helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for x in self.inputs
        ]
        outputs = [helper.make_empty_tensor_value_info(x.name) for x in self.outputs]
        weights = [numpy_helper.from_array(value, name) for name, value in self.constants.items()]
        graph = helper.make_graph(nodes, self.name, inputs, outputs, weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def expected(self):
        return by_onnxruntime(self.as_onnx(), self.feed)


def dense_net(m=24, k=40, n=36):
    net = Net()
    y = net.add_layer("MatMul", net.random(m, k), net.weights(k, n), name="dense")
    return net.giving(net.add_layer("Reshape", y, np.array([n, m]), name="view"))


def guarded_buffer(cl_context, nbytes, at_end):
    import pyopencl as cl

    return cl.Buffer(cl_context, cl.mem_flags.USE_HOST_PTR, hostbuf=guarded(nbytes or 1, at_end))


@contextlib.contextmanager
def guard_pages(at_end):
    """Every tensor gets a guarded buffer to itself. A CPU device's stray access is then fatal."""
    from layertap.runtime.backends.gpu_acc import schedule
    from layertap.runtime.backends.gpu_acc.memory import DeviceMemory
    from layertap.runtime.backends.gpu_acc.runner import ClRunner

    def apart(uses, most_bytes):
        blocks = list(dict.fromkeys(block for block, _ in uses if not block.allocation))
        return {block: (i, 0) for i, block in enumerate(blocks)}, [x.nbytes for x in blocks]

    def make_room(runner, needed):
        context, arguments = runner._context.cl_context, runner._schedule.arguments
        # A part of a block may be copied in quads, which count on the block's being aligned.
        for launch in filter(None, arguments.launches):
            for block in launch.blocks * (("WIDTH", 4) in launch.program.macros):
                if (arena := runner._schedule.places[arguments.blocks[block], 0]) >= 0:
                    needed[arena] += -needed[arena] % 16
        runner._arenas = [mock.Mock(buffer=guarded_buffer(context, n, at_end)) for n in needed]
        if fault := runner._schedule.fault:
            runner._arenas[runner._schedule.places[fault.place, 0]] = runner._allocate(4)

    def weights(memory, nbytes, lender):
        return guarded_buffer(memory._cl_context, nbytes, at_end)

    with (
        mock.patch.object(schedule, "place_blocks", apart),
        mock.patch.object(ClRunner, "_make_room", make_room),
        mock.patch.object(DeviceMemory, "_buffer", weights),
    ):
        yield


class Checker:
    """One runtime for many networks. Its first stays loaded, which keeps the programs built."""

    def __init__(self, **options):
        self.runtime = gpu_runtime(**options)
        self.backend = self.runtime.device_spec.backend("GpuAcc")
        load(self.runtime, dense_net())

    def run(self, graph, feed):
        network = load(self.runtime, graph)
        try:
            return list(self.runtime.enqueue_workload(network, feed).values())
        finally:
            self.runtime.unload_network(network)

    def launches(self, net, share=1e-4):
        """Check a network, and return the number of kernels that it launches."""
        self.check(net, share)
        before = self.backend.context.totals.launches
        self.run(net, net.feed)
        return self.backend.context.totals.launches - before

    def check(self, net, share=1e-4):
        expected = net.expected()
        assert_close(self.run(net, net.feed), expected, share)
        for at_end in (True, False) if self.backend.device.kind == "cpu" else ():
            with guard_pages(at_end):
                assert_close(self.run(net, net.feed), expected, share)
