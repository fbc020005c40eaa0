"""The integer kernels, on every tile shape: the same bits as CpuRef, and close to onnxruntime."""

import re
from contextlib import suppress

import numpy as np
import pytest
from llvmlite import binding

from layertap.errors import LayertapError
from layertap.runtime import Graph, InferenceSession, load_model, optimize
from layertap.runtime.backends.cpu_acc.jit import INSTRUCTION_SETS, compiler
from layertap.runtime.backends.cpu_acc.kernels.quantised import vector_ops
from layertap.runtime.backends.cpu_acc.kernels.quantised.matmul import UNROLL, integer_product
from layertap.runtime.backends.cpu_acc.lowerings import LOWERINGS
from tests.runtime.backends.cpu_acc.test_memory_safety import damage
from tests.support.guard_pages import guard_pages
from tests.support.random_layers import Case
from tests.support.random_quantised import FAMILIES

each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)


def made(family, seed):
    case = Case(seed)
    case.special = False
    result, op = family(case)
    return case.finish(result), op


def run(model, feed, backend="CpuAcc", threads=1, **options):
    options = {backend: options}
    with InferenceSession(model, backends=[backend], threads=threads, backend_options=options) as s:
        return s.run(None, feed)[0]


def check(family, seed, **options):
    case, op = made(family, seed)
    assert op in [layer.op for layer in optimize(load_model(case.model())).graph.layers]
    with guard_pages(at_end=seed % 4 > 0):
        found = run(case.model(), case.feed, threads=1 + seed % 3, **options)
    reference, (wanted,) = run(case.model(), case.feed, "CpuRef"), case.expected()
    if wanted.dtype.kind == "f":
        case.check([found])
        case.check([reference])
    else:
        if op in LOWERINGS and family.__name__ != "dynamic":
            np.testing.assert_array_equal(found, reference, strict=True)
        for result in (found, reference):
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
            assert abs(result.astype(int) - wanted).max() <= (wanted.itemsize == 1)


@each_family
def test_agrees_with_cpu_ref_and_onnxruntime(family):
    for seed in range(25):
        check(family, seed)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_tile_shape_is_right_on_this_processor(name):
    for family in FAMILIES:
        for seed in range(6 if family.__name__ == "convolution" else 2):
            check(family, seed, instruction_set=name)


@each_family
def test_a_damaged_model_is_refused_or_stays_in_bounds(family):
    def survives(seed):
        case, _ = made(family, seed)
        damage(case)
        with suppress(LayertapError), guard_pages(at_end=True):
            return run(case.model(), case.feed) is not None
        return False

    assert {survives(seed) for seed in range(20)} == {True, False}


def test_resize_stops_at_the_end_of_an_axis_that_float32_cannot_count():
    case, x = Case(0), np.full((1, 1, 1, 2**24 + 4), 7, np.uint8)
    grid = case.constant(1, "float32"), case.constant(0, "uint8")
    mode = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    y = case.node("DequantizeLinear", case.given(x), *grid)
    y = case.node("Resize", y, "", "", case.constant([1, 1, 1, 2]), **mode)
    case.outputs = [case.node("QuantizeLinear", y, *grid)]
    with guard_pages(at_end=True):
        assert run(case.model(), case.feed).ravel().tolist() == [7, 7]


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("weight", [np.int8(127), np.int8(-128), np.uint8(255)])
def test_the_largest_operands_do_not_saturate(name, weight):
    graph, depth = Graph(), 4096
    x = graph.add_input("x", (7, depth), np.uint8)
    graph.add_output(graph.add_layer("MatMulInteger", x, np.full((depth, 17), weight)))
    found = run(graph, {"x": np.full((7, depth), 255, np.uint8)}, instruction_set=name)
    np.testing.assert_array_equal(found, np.full((7, 17), 255 * int(weight) * depth))


@pytest.mark.parametrize("x", [[0, 0, 0], [1, 2, 3], [-5, -1, 0], [1, np.nan, -2], [1e-30, 0, 0]])
def test_dynamic_ranges_at_their_edges(x):
    graph, feed = Graph(), {"x": np.array(x, np.float32)}
    quantised = graph.add_layer_with_outputs("DynamicQuantizeLinear", 3, graph.add_input("x", [3]))
    graph.add_output(graph.add_layer("DequantizeLinear", *quantised))
    found, real = run(graph, feed), ~np.isnan(feed["x"])
    np.testing.assert_array_equal(found, run(graph, feed, "CpuRef"))
    assert abs(found - x)[real].max() <= np.nanmax(np.abs(x)) / 255


@pytest.mark.parametrize(
    ("name", "triple", "processor", "multiply", "stack"),
    [
        (
            "neon",
            "aarch64-linux-gnu",
            "neoverse-n1",
            r"\bsmlal2?\b",
            r"\b[qd]\d+\b.*\[(sp|x29|x19)",
        ),
        (
            "avx2",
            "x86_64-linux-gnu",
            "znver3",
            r"vpmaddwd.*ymm",
            r"ymm.*%r(sp|bx)\)|%r(sp|bx)\).*ymm",
        ),
        (
            "avx512",
            "x86_64-linux-gnu",
            "cascadelake",
            r"vp(maddwd|dpwssd).*zmm",
            r"\(%r(sp|bx)\).*zmm|zmm.*\(%r(sp|bx)\)",
        ),
    ],
)
def test_the_inner_loop_is_as_planned(monkeypatch, name, triple, processor, multiply, stack):
    monkeypatch.setattr(vector_ops, "host_has", lambda feature: True)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    isa, variant = (
        INSTRUCTION_SETS[name],
        {"depthwise": False, "result": "bytes", "activation": "clip"},
    )
    machine = binding.Target.from_triple(triple).create_target_machine(processor, opt=2)
    module = compiler.optimised(integer_product.emit("f", isa, variant), machine)
    blocks = re.split(r"^\.LBB\w+:", machine.emit_assembly(module), flags=re.M)
    loop = max(blocks, key=lambda block: len(re.findall(multiply, block)))
    assert len(re.findall(multiply, loop)) == UNROLL * isa.tile_rows * isa.tile_vectors
    assert not re.search(stack, loop)
