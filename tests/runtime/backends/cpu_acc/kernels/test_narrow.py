"""The products of bytes and of bfloat16, on every instruction: real here, or else emulated."""

import re
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from llvmlite import binding
from ml_dtypes import bfloat16

from layertap.runtime import Graph, InferenceSession
from layertap.runtime.backends.cpu_acc.jit import EXTENDED_SETS, compiler, isa
from layertap.runtime.backends.cpu_acc.kernels.narrow.product import bfloat16_product, byte_product
from layertap.runtime.backends.cpu_acc.lowerings import narrow
from layertap.runtime.backends.cpu_acc.program import Program
from tests.support.guard_pages import guard_pages
from tests.support.tflite_models import Model, random_values

BYTE_SETS = list({x.byte_dot: x.name for x in EXTENDED_SETS.values() if x.byte_dot}.values())
BFLOAT16_SETS = [x.name for x in EXTENDED_SETS.values() if x.bfloat16_dot]
SIZES = [(17, 3, 1), (18, 64, 32), (33, 65, 33), (49, 130, 70), (1, 300, 200), (200, 100, 17)]


@contextmanager
def expecting(kernel, calls=1):
    kernels, call = [], Program.call

    def noting_call(program, kernel, *fixed, **arguments):
        kernels.append(kernel)
        call(program, kernel, *fixed, **arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "call", noting_call)
        patch.setattr(narrow, "level_2_budget", lambda: 20_000)  # so that there are many bands
        yield
    assert kernels.count(kernel) == calls


def run(model, x, seed=0, backend="CpuAcc", **options):
    settings = {"threads": (1, 2, 6)[seed % 3], "backend_options": {backend: options}}
    with (
        guard_pages(at_end=seed % 4 > 0),
        InferenceSession(model, backends=[backend], **settings) as session,
    ):
        return session.run(None, {"x": x})[0]


def one_layer(op, x, *constants, **attributes):
    graph = Graph()
    inputs = graph.add_input("x", x.shape, x.dtype), *constants
    graph.add_output(graph.add_layer(op, *inputs, **attributes))
    return graph


def weights_for(name, rng, shape):
    """Of eight bits, or of seven for an instruction that would saturate."""
    return random_values(rng, shape, "int8") >> ("pmadd" in EXTENDED_SETS[name].byte_dot)


@pytest.mark.parametrize("name", BYTE_SETS)
def test_sums_of_bytes_are_exact_at_any_size(name):
    rng = np.random.default_rng(0)
    for seed, (rows, depth, columns) in enumerate(SIZES):
        x, w = random_values(rng, (rows, depth), "uint8"), weights_for(name, rng, (depth, columns))
        model = one_layer("MatMulInteger", x, w, np.array(seed * 50, np.uint8))
        with expecting(byte_product):
            found = run(model, x, seed, instruction_set=name)
        np.testing.assert_array_equal(found, (x.astype(int) - seed * 50) @ w)


@pytest.mark.parametrize(
    ("pair", "calls"),
    [((64, 64), 1), ((127, -128), 1), ((-64, -64), 1), ((64, 65), 0), ((-1, -128), 0)],
)
def test_weights_that_could_saturate_a_pair_are_widened_instead(pair, calls):
    x, w = np.full((20, 64), 255, np.uint8), np.zeros((64, 5), np.int8)
    w[-2:, -1] = pair
    with expecting(byte_product, calls):
        found = run(one_layer("MatMulInteger", x, w), x, instruction_set="avx2")
    np.testing.assert_array_equal(found, x.astype(int) @ w)


@pytest.mark.parametrize("name", BYTE_SETS)
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_padded_convolution_gives_the_bits_of_the_widening_kernel(name, dtype):
    """With float32 activations, each image has a scale and a zero point of its own."""
    rng, model, scales = np.random.default_rng(0), Model(), np.linspace(0.001, 0.002, 70)
    grid = {"scale": 0.05, "zero": -7} if dtype == "int8" else {}
    bias = (
        model.constant(rng.integers(-999, 999, 70, "int32"), scale=scales * 0.05)
        if grid
        else random_values(rng, [70], dtype)
    )
    x = random_values(rng, (2, 9, 7, 6), dtype)
    weights = model.constant(weights_for(name, rng, (70, 3, 3, 6)), scale=scales)
    inputs = [model.input(x.shape, dtype, name="x", **grid), weights, bias]
    y = model.output((2, 5, 7, 70), dtype, **grid)
    model.add("CONV_2D", inputs, y, "Conv2D", strideW=1, strideH=2)
    with expecting(byte_product):
        found = run(bytes(model), x, seed=1, instruction_set=name)
    with expecting(byte_product, calls=0):
        np.testing.assert_array_equal(found, run(bytes(model), x, instruction_set="portable"))
    assert len(np.unique(found)) > 100


def rounded(x):
    return x.astype(bfloat16).astype(np.float32)


@pytest.mark.parametrize("name", BFLOAT16_SETS)
def test_fast_math_rounds_the_factors_and_nothing_else(name):
    rng = np.random.default_rng(0)
    for seed, (rows, depth, columns) in enumerate(SIZES[1:]):
        x, w = (rng.standard_normal(shape, "f4") for shape in [(rows, depth), (depth, columns)])
        x.view(np.uint32)[1:2, 5] = 0x7FFFFFFF  # a NaN that would round to -0
        with expecting(bfloat16_product):
            found = run(one_layer("MatMul", x, w), x, seed, instruction_set=name, fast_math=True)
        np.testing.assert_allclose(found, rounded(x).astype(float) @ rounded(w), atol=1e-4)


@pytest.mark.parametrize("name", BFLOAT16_SETS)
def test_rows_that_many_threads_read_are_rounded_once_with_the_same_result(name):
    rng, options = np.random.default_rng(0), {"instruction_set": name, "fast_math": True}
    x, w = (rng.standard_normal(shape, "f4") for shape in [(7, 101), (101, 384)])
    with patch.object(narrow, "_rounded_once", wraps=narrow._rounded_once) as rounding:
        alone, shared = (run(one_layer("MatMul", x, w), x, seed, **options) for seed in (0, 2))
    rounding.assert_called_once()
    np.testing.assert_array_equal(shared, alone)


@pytest.mark.parametrize("name", BFLOAT16_SETS)
def test_a_tensor_between_two_products_is_stored_rounded_with_the_same_result(name):
    rng, graph, found = np.random.default_rng(0), Graph(), []
    x, up, down = (rng.standard_normal(s, "f4") for s in [(37, 50), (50, 70), (70, 50)])
    hidden = graph.add_layer("Relu", graph.add_layer("MatMul", graph.add_input("x", x.shape), up))
    for output in (graph.add_layer("MatMul", hidden, down), hidden):
        graph.add_output(output)
        with patch.object(Program, "call", autospec=True, side_effect=Program.call) as call:
            found.append(run(graph, x, seed=1, instruction_set=name, fast_math=True))
        assert call.call_args_list[0].kwargs["rounds"] == (output is not hidden)
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("name", BFLOAT16_SETS)
def test_fast_math_in_a_convolution_with_bias_residual_and_activation(name):
    rng, graph = np.random.default_rng(0), Graph()
    x, w, bias = (rounded(rng.normal(size=s)) for s in [(2, 20, 6, 5), (20, 20, 3, 3), 20])
    image = graph.add_input("x", x.shape)
    y = graph.add_layer("Conv", image, w, bias, pads=[1, 2, 1, 2], dilations=[1, 2])
    graph.add_output(graph.add_layer("Relu", graph.add_layer("Add", y, image)))
    with expecting(bfloat16_product):
        found = run(graph, x, seed=1, instruction_set=name, fast_math=True)
    np.testing.assert_allclose(found, run(graph, x, backend="CpuRef"), atol=1e-4)


@pytest.mark.parametrize(("name", "is_on"), [("amx", False), ("avx2", True)])
def test_products_stay_in_float32_without_the_option_or_the_instructions(name, is_on):
    x = np.random.default_rng(0).standard_normal((64, 64), "f4")
    found = run(one_layer("MatMul", x, x), x, instruction_set=name, fast_math=is_on)
    np.testing.assert_allclose(found, x.astype(float) @ x, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "processor", "dot", "count"),
    [
        ("avx2", "znver3", "pmaddubsw256", 40),
        ("avx_vnni", "alderlake", "vpdpbusd256", 48),
        ("avx512", "skylake-avx512", "pmaddubsw512", 64),
        ("avx512_vnni", "cascadelake", "vpdpbusd512", 64),
        ("avx512_bf16", "znver4", "vdpbf16ps", 64),
        ("amx", "sapphirerapids", "tdpbusd", 4),
        ("amx", "sapphirerapids", "tdpbf16ps", 4),
        ("neon_dot", "neoverse-n1", "sdot", 80),
        ("neon_i8mm", "neoverse-v1", "smmla", 32),
    ],
)
def test_the_real_instruction_is_emitted_and_no_sum_spills(
    monkeypatch, name, processor, dot, count
):
    wanted, is_arm = EXTENDED_SETS[name], name.startswith("neon")
    features = ",".join(f"+{feature}" for feature in wanted.features)
    monkeypatch.setattr(isa, "host_processor", lambda: (processor, features))
    assert (isa.host_instruction_set() == wanted) == (name not in isa._ONLY_BY_NAME)
    kernel, variant = bfloat16_product, {"has_residual": False, "rounds": False}
    if dot == wanted.byte_dot:
        kernel, variant = (
            byte_product,
            {"dtype": np.dtype("u1"), "per_row": False, "result": "sums"},
        )
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(f"{'aarch64' if is_arm else 'x86_64'}-linux-gnu")
    machine = target.create_target_machine(processor, opt=2)
    text = kernel.emit("f", wanted, {"dot": dot, "activation": "clip", **variant})
    blocks = re.split(
        r"^\.LBB\w+:", machine.emit_assembly(compiler.optimised(text, machine)), flags=re.M
    )
    instruction = re.sub("256|512", "", dot)
    loop = max(blocks, key=lambda block: block.count(instruction))
    assert loop.count(instruction) == count
    loop = loop[: loop.rindex(instruction)]
    assert not re.search(r"\bq\d+\b.*\[(sp|x29|x19)|[yz]mm.*(Spill|Reload)", loop)
