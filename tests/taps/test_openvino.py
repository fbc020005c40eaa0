"""The OpenVINO tap, on the real OpenVINO, in a program that knows nothing of layertap."""

import importlib.util
import platform

import pytest

from layertap.pipe.model import facts
from tests.support.networks import floats, parsed
from tests.support.outside import missing
from tests.support.taps import record, without_layertap

DENSE = """g (float[{batch},8] x) => (float[{batch},4] y) {{
    ["/block/dense/MatMul"] h = MatMul (x, w)  ["/block/Softmax"] y = Softmax (h) }}"""
GENERATOR = """g (float[1,n] input_ids, float[1,total] attention_mask, float[1] beam_idx)
    => (float[1,n] y, float[1,total] z) {
    ["__module.h.0.act/aten::tanh/Tanh"] t = Tanh (input_ids)  y = Softmax (t)
    ["aten::add/Add"] z = Add (attention_mask, beam_idx) }"""
PROGRAM = """
    import sys
    sys.modules["openvino_telemetry"] = None
    import hashlib, os, time, numpy as np, openvino as ov
    def show(values):
        print(hashlib.sha1(values.tobytes()).hexdigest())
    def x(batch=2):
        return np.random.default_rng(batch).random((batch, 8), np.float32)
    core, settings = ov.Core(), {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 2}
    print(core.available_devices[0], [name for name in os.environ if "ITT" in name])

    fixed = core.compile_model(core.read_model("fixed.onnx"), "CPU", settings)
    for _ in range(20):
        show(fixed(x())[0])
    try:
        fixed(x(3))
    except RuntimeError as error:
        print(error)

    sized = core.compile_model("sized.onnx", "CPU", settings)
    request = sized.create_infer_request()
    for feed in x(1), [x(2)], {"x": x(3)}, {sized.input(0): ov.Tensor(x(4))}, None:
        show(request.infer(feed)[0])
    request.start_async(x(5)), request.wait()
    show(request.results[0])
    request.start_async(x(6))
    while request.latency <= 0:
        time.sleep(0.001)

    quick, feeds = core.compile_model("quick.onnx", "CPU", settings), [x(1), x(2), x(2)[:, :7]]
    for index in range(3000):
        feed = feeds[2 if index % 500 == 499 else index // 50 % 2]
        try:
            given = [feed, [feed], {"x": feed}][index // 125 % 3]
            results = quick(given, share_inputs=index > 1500)
        except RuntimeError:
            print(index, type(results), results[0].tobytes())

    generator = core.compile_model("generator.onnx", "CPU", settings)
    for tokens, total in (3, 3), (1, 4), (1, 1), (1, 2):
        generator([np.ones(shape, "f") for shape in ((1, tokens), (1, total), 1)])

    queue = ov.AsyncInferQueue(core.compile_model("queued.onnx", "CPU", {"NUM_STREAMS": 2}), 2)
    results = {}
    queue.set_callback(lambda done, n: results.update({n: done.get_output_tensor().data.copy()}))
    for number in range(30):
        queue.start_async(x(1 + number % 3), number)
    queue.wait_all()
    show(np.concatenate([results[number] for number in range(30)]))
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    if importlib.util.find_spec("openvino") is None:
        missing("needs OpenVINO: pip install openvino")
    folder = tmp_path_factory.mktemp("openvino")
    for name, batch in {"fixed": 2, "sized": "n", "quick": "n", "queued": "n"}.items():
        model = parsed(DENSE.format(batch=batch), w=floats(8, 4))
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
    (folder / "generator.onnx").write_bytes(parsed(GENERATOR).SerializeToString())
    return record(folder, PROGRAM)


def test_results_and_exceptions_are_as_without_the_tap(recorded):
    assert recorded.done.stdout == without_layertap(recorded.folder.parent)


def test_every_call_is_counted_even_if_nothing_waits_for_it(recorded):
    counts = {name: (x.inferences, x.failures) for name, x in recorded.networks.items()}
    assert counts == {
        "fixed": (21, 1),
        "sized": (7, 0),
        "quick": (3000, 6),
        "generator": (4, 0),
        "queued": (30, 0),
    }


def test_every_call_has_its_sizes_however_its_inputs_are_given(recorded):
    assert recorded.batch_sizes("sized") == [1, 2, 3, 4, 4, 5, 6]
    assert recorded.batch_sizes("quick") == [1 + index // 50 % 2 for index in range(3000)]
    assert recorded.are_in_turn("quick")


def test_a_stateful_generator_s_prompt_is_prefill_even_if_it_is_one_token(recorded):
    assert recorded.fact("generator", facts.PREFILL_TOKENS) == [3, 0, 1, 0]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere, calls are timed whole")
def test_rows_have_the_model_s_names_also_in_a_queue(recorded):
    dense, softmax = recorded.networks["fixed"].layers
    assert (dense.op, dense.module, dense.flops) == ("FullyConnected", "block.dense", 2 * 2 * 8 * 4)
    assert (softmax.op, softmax.backend, softmax.count) == ("Softmax", "CPU", 20)
    assert {x.module for x in recorded.networks["generator"].layers} == {"h.0.act", None}
    queued = recorded.layers("queued")[dense.name]
    assert 0 < queued.measured < queued.count
