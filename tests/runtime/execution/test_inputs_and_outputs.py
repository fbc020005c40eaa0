"""Arrays as people bring them, the caller's output arrays, and imported buffers."""

import array
import gc
import os
import weakref

import numpy as np
import pytest

from layertap.errors import BufferImportError, InputError
from layertap.runtime import Graph, MemorySource
from tests.support.networks import floats

X = floats(2, 4)


def doubling(dtype=np.float32):
    graph = Graph("doubling")
    x = graph.add_input("x", ["n", 4], dtype)
    graph.add_output(graph.add_layer("Add", x, x), "y")
    return graph


def unaligned(values):
    moved = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    moved[...] = values
    return moved


def read_only(values):
    return np.frombuffer(values.tobytes(), values.dtype).reshape(values.shape)


@pytest.fixture(params=["CpuAcc", "CpuRef"])
def network(load, request):
    return load(doubling(), [request.param])


@pytest.mark.parametrize(
    "given",
    [
        X.astype(np.float64), X.astype(">f4"), np.asfortranarray(X), np.repeat(X, 2, 1)[:, ::2],
        X[::-1].copy()[::-1], read_only(X), unaligned(X), X.tolist(), memoryview(X),
    ],
)  # fmt: skip
def test_any_array_of_floats_gives_the_clean_result(runtime, network, given):
    np.testing.assert_array_equal(runtime.enqueue_workload(network, {"x": given})["y"], 2 * X)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "input 'x' is missing"),
        ({"X": X}, "no input 'X'; the inputs are: 'x'"),
        ({"x": X, "z": X}, "no input 'z'"),
        ({"x": X, 0: X}, "given twice"),
        ({"x": X.T}, r"input 'x' has shape \[4, 2\]; the model wants \[n, 4\]"),
        ({"x": X[0]}, r"has shape \[4\]"),
        ({"x": X.astype(np.uint8)}, "input 'x' is uint8; the model wants float32"),
        ({"x": None}, "input 'x' is object"),
        ({"x": [[1.0], []]}, "not an array"),
        (X, "in a dict by name"),
    ],
)
def test_a_wrong_input_is_named(runtime, load, feeds, message):
    with pytest.raises(InputError, match=message):
        runtime.enqueue_workload(load(doubling(), ["CpuRef"]), feeds)


def test_integers_convert_only_if_they_fit(runtime, load):
    network, ones = load(doubling(np.int32)), np.ones((1, 4), np.int64)
    assert runtime.enqueue_workload(network, {"x": ones})["y"].tolist() == [[2] * 4]
    with pytest.raises(InputError, match="do not fit into int32"):
        runtime.enqueue_workload(network, {"x": ones << 40})


def test_results_belong_to_the_caller(runtime, load):
    graph = Graph()
    x = graph.add_input("x", [2, 4])
    for name in (x, graph.add_constant(X, "k"), graph.add_layer("Flatten", x), x):
        graph.add_output(name)
    network, given = load(graph), X.copy()
    for _ in range(2):
        for result in runtime.enqueue_workload(network, {"x": given}).values():
            np.testing.assert_array_equal(result, X)
            result[...] = 0


@pytest.mark.parametrize("make", [np.empty_like, np.asfortranarray, unaligned])
def test_outputs_go_into_the_caller_s_array(runtime, network, make):
    into = make(X)
    assert runtime.enqueue_workload(network, {"x": X}, {"y": into})["y"] is into
    np.testing.assert_array_equal(into, 2 * X)


def test_an_output_may_overwrite_its_input(runtime, load):
    graph, both = Graph(), floats(40, 40)
    graph.add_output(graph.add_layer("MatMul", graph.add_input("x", [40, 40]), "x"), "y")
    runtime.enqueue_workload(load(graph), {"x": both}, {"y": both})
    np.testing.assert_allclose(both, floats(40, 40) @ floats(40, 40), atol=1e-4)


@pytest.mark.parametrize(
    ("into", "message"),
    [
        (floats(3, 4), r"has shape \[3, 4\]"),
        (X.astype(float), "float64"),
        (read_only(X), "writable"),
    ],
)
def test_a_wrong_output_array_is_refused(runtime, network, into, message):
    with pytest.raises(InputError, match=message):
        runtime.enqueue_workload(network, {"x": X}, {"y": into})


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def as_numpy():
    return (values := np.zeros((2, 4), np.float32)), values


def as_dlpack():
    return OnlyDLPack(values := np.zeros((2, 4), np.float32)), values


def as_bytes():
    return (buffer := bytearray(32)), np.frombuffer(buffer, np.float32).reshape(2, 4)


def as_typed_buffer():
    return (buffer := array.array("f", [0] * 8)), np.frombuffer(buffer, np.float32).reshape(2, 4)


@pytest.mark.parametrize("make", [as_numpy, as_dlpack, as_bytes, as_typed_buffer])
def test_imported_buffers_are_used_in_place_on_both_ways_of_running(runtime, network, make):
    (source, x), (target, y) = make(), make()
    ids = {
        "imported_inputs": runtime.import_inputs(network, {"x": source}),
        "imported_outputs": runtime.import_outputs(network, {0: target}),
    }
    x[...] = X
    assert np.shares_memory(runtime.enqueue_workload(network, **ids)["y"], y)
    np.testing.assert_array_equal(y, 2 * X)
    x[...] = -X
    runtime.execute(runtime.create_working_mem_handle(network), **ids)
    np.testing.assert_array_equal(y, -2 * X)


def test_a_mapped_file_descriptor(runtime, network):
    with (
        os.fdopen(os.memfd_create("x"), "r+b", 0) as x,
        os.fdopen(os.memfd_create("y"), "r+b", 0) as y,
    ):
        x.truncate(X.nbytes), y.truncate(X.nbytes)
        inputs = runtime.import_inputs(network, {"x": x.fileno()}, MemorySource.DMA_BUF)
        outputs = runtime.import_outputs(network, {"y": y}, MemorySource.DMA_BUF)
        x.write(X.tobytes())
        runtime.enqueue_workload(network, imported_inputs=inputs, imported_outputs=outputs)
        assert y.read() == (2 * X).tobytes()


@pytest.mark.parametrize(
    ("buffer", "reason"),
    [
        (unaligned(X), "alignment"), (np.asfortranarray(X), "strides"), (X.astype(">f4"), "type"),
        (read_only(X), "read-only"), (floats(2, 5), "shape"), (bytearray(20), "size"),
        (X.tolist(), "neither a buffer nor DLPack"),
    ],
)  # fmt: skip
def test_what_cannot_be_imported_is_refused_with_the_reason(runtime, load, buffer, reason):
    with pytest.raises(BufferImportError, match=f"output 'y' cannot be imported: .*{reason}"):
        runtime.import_outputs(load(doubling(), ["CpuRef"]), {"y": buffer})


def test_a_buffer_lives_until_it_is_cleared(runtime, network):
    buffer = X.copy()
    alive, ids = weakref.ref(buffer), runtime.import_inputs(network, {"x": buffer})
    del buffer
    gc.collect()
    np.testing.assert_array_equal(
        runtime.enqueue_workload(network, imported_inputs=ids)["y"], 2 * X
    )
    with pytest.raises(InputError, match="given twice"):
        runtime.enqueue_workload(network, {"x": X}, imported_inputs=ids)
    runtime.clear_imported_inputs(network, ids)
    assert alive() is None
    for use in (runtime.clear_imported_inputs, runtime.clear_imported_outputs):
        with pytest.raises(InputError, match="no imported"):
            use(network, ids)


def test_a_network_with_a_memory_source_never_copies(runtime, load):
    sources = {"input_source": MemorySource.MALLOC, "output_source": MemorySource.MALLOC}
    network, into = load(doubling(), **sources), bytearray(X.nbytes)
    runtime.enqueue_workload(network, {"x": X}, {"y": into})
    assert into == (2 * X).tobytes()
    with pytest.raises(BufferImportError, match="float64"):
        runtime.enqueue_workload(network, {"x": X.astype(float)})
