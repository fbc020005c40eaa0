"""The integer product of a few rows gives the general kernel's bits, and stays in bounds."""

import itertools

import numpy as np
import pytest

from layertap.runtime import Graph, InferenceSession
from layertap.runtime.backends.cpu_acc.jit import INSTRUCTION_SETS
from layertap.runtime.backends.cpu_acc.kernels.quantised.few_rows import few_rows_product
from layertap.runtime.backends.cpu_acc.lowerings.quantised import conv_matmul
from layertap.runtime.backends.cpu_acc.lowerings.quantised.product import FEW_ROWS
from layertap.runtime.backends.cpu_acc.program import Program
from tests.support.guard_pages import guard_pages
from tests.support.tflite_models import Model, random_values

each_instruction_set = pytest.mark.parametrize("name", INSTRUCTION_SETS)


def check(model, x, name, seed):
    """Run under guard pages, and compare with a run that is kept to the general kernel."""
    kernels, call = [], Program.call

    def noting_call(program, kernel, *fixed, **arguments):
        kernels.append(kernel)
        call(program, kernel, *fixed, **arguments)

    def run(threads):
        options = {"CpuAcc": {"instruction_set": name}}
        with InferenceSession(
            model, backends=["CpuAcc"], threads=threads, backend_options=options
        ) as session:
            return session.run(None, {"x": x})[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "call", noting_call)
        with guard_pages(at_end=seed % 4 > 0):
            found = run(1 + seed % 3)
        patch.setattr(conv_matmul, "FEW_ROWS", 0)
        np.testing.assert_array_equal(found, run(1), strict=True)
    assert kernels.count(few_rows_product) == 1
    return found


@each_instruction_set
@pytest.mark.parametrize("weight_type", ["int8", "uint8"])
def test_sums_are_exact_at_any_size(name, weight_type):
    rng, widths = np.random.default_rng(0), [(1, 1), (7, 33), (17, 16), (33, 5), (301, 270)]
    sizes = itertools.product([1, 2, 3, 4, 5, FEW_ROWS], widths)
    for seed, (rows, (depth, columns)) in enumerate(sizes):
        x = random_values(rng, (rows, depth), "uint8")
        w, zero_point = random_values(rng, (depth, columns), weight_type), np.uint8(seed * 8)
        graph = Graph()
        inputs = graph.add_input("x", x.shape, x.dtype), w, np.array(zero_point)
        graph.add_output(graph.add_layer("MatMulInteger", *inputs))
        np.testing.assert_array_equal(check(graph, x, name, seed), (x.astype(int) - zero_point) @ w)


@each_instruction_set
@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("shape", [(1, 70), (6, 9), (1, 1, 1, 40), (2, 2, 3, 19)])
def test_dense_layers_and_pointwise_convolutions(name, dtype, shape):
    """With float32 activations, each row or image has a scale and a zero point of its own."""
    rng, model, columns = np.random.default_rng(0), Model(), 37
    scales = rng.uniform(0.001, 0.002, columns)
    weights = random_values(rng, (columns, *[1] * (len(shape) - 2), shape[-1]), "int8")
    grid = {"scale": 0.05, "zero": -7} if dtype == "int8" else {}
    bias = (
        model.constant(rng.integers(-999, 999, columns, "int32"), scale=scales * 0.05)
        if grid
        else random_values(rng, [columns], dtype)
    )
    inputs = [model.input(shape, dtype, name="x", **grid), model.constant(weights, scale=scales)]
    y = model.output((*shape[:-1], columns), dtype, **grid)
    if len(shape) == 2:
        model.add("FULLY_CONNECTED", [*inputs, bias], y, "FullyConnected")
    else:
        model.add("CONV_2D", [*inputs, bias], y, "Conv2D", strideW=1, strideH=1)
    found = check(bytes(model), random_values(rng, shape, dtype), name, seed=shape[0])
    assert len(np.unique(found)) > 20
