"""Other runtimes' own profiles open as captures, however they were saved."""

import gzip
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from layertap.errors import CaptureError
from layertap.pipe.model.structure import ENQUEUE
from layertap.pipe.statistics import Statistics
from layertap.taps.profiles import json_text, pytorch, read_recording, runs
from tests.support.networks import parsed
from tests.support.outside import layertap
from tests.support.pipe import Kept

FOLDER = Path(__file__).with_name("recordings")
FILES = sorted(FOLDER.glob("*.gz"))
OPERATORS = ["conv2d", "relu", "flatten", "linear"]


def text_of(name):
    return gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes()).decode()


def networks_of(path):
    statistics = Statistics()
    for batch in read_recording(path):
        statistics.write(batch)
    return statistics.networks()


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "profile").write_bytes(data)
        return tmp_path / "profile"

    return saved


def test_a_profile_of_the_installed_onnxruntime_keeps_its_times_and_shapes(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "BATCH_FIGURES", 50)
    text = "g (float[n,64] x) => (float[n,32] y) { dense = MatMul(x, w) y = Softmax(dense) }"
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "run")
    model = parsed(text, w=np.ones((64, 32), np.float32)).SerializeToString()
    session, lengths = onnxruntime.InferenceSession(model, options), [4] * 5 + list(range(1, 16))
    for length in lengths:
        session.run(None, {"x": np.ones((length, 64), np.float32)})
    events = json.loads(Path(session.end_profiling()).read_text())

    def total_ns(name):
        return 1000 * sum(event["dur"] for event in events if event["name"] == name)

    (network,) = networks_of(tmp_path)
    dense, _ = network.layers
    assert (network.inferences, network.total_ns) == (20, total_ns("model_run"))
    assert (dense.op, dense.total_ns) == ("MatMul", total_ns("dense_kernel_time"))
    assert dense.flops == 2 * 64 * 32 * np.mean(lengths)
    assert len(Kept(read_recording(tmp_path)).all("plans")) == 2


def test_onnxruntime_s_loops_nest_and_a_gpu_s_nodes_are_marked(saved):
    events = json.loads(text_of("onnxruntime"))
    for event in events:
        if event["name"] == "dense_kernel_time":
            event["args"]["provider"] = "CUDAExecutionProvider"
    dense, loop, inner, *_ = networks_of(saved(events))[0].layers
    assert (dense.backend, dense.enqueue_only, loop.fallbacks[0].backend) == ("CUDA", True, "CUDA")
    assert (inner.op, inner.parent, inner.count) == ("Sigmoid", "loop", 15)


def test_onnxruntime_s_threads_are_told_apart(saved):
    events = json.loads(text_of("onnxruntime"))
    (alone,) = networks_of(saved(events))
    pooled = [event | {"tid": 1} if event["cat"] == "Node" else event for event in events]
    assert networks_of(saved(pooled))[0].layers == alone.layers
    (both,) = networks_of(saved([x for event in events for x in (event, event | {"tid": 1})]))
    assert [x.total_ns for x in both.layers] == [2 * x.total_ns for x in alone.layers]


@pytest.mark.parametrize(
    ("kind", "name"),
    [("plain", "model"), ("steps", "model"), ("marked", "inference"), ("stack", "Sequential_0")],
)
def test_pytorch_s_inferences_are_found(kind, name):
    (network,) = networks_of(FOLDER / f"pytorch-{kind}.json.gz")
    operators = [layer for layer in network.layers if layer.op in OPERATORS]
    events = json.loads(text_of(f"pytorch-{kind}"))["traceEvents"]
    assert (network.name, network.inferences) == (name, 3)
    for layer, op in zip(operators, OPERATORS, strict=True):
        expected_us = sum(event["dur"] for event in events if event["name"] == f"aten::{op}")
        assert (layer.op, layer.total_ns) == (op, round(1000 * expected_us))
    assert operators[0].module == operators[0].parent == ("Conv2d_0" if kind == "stack" else None)


def test_a_pytorch_trace_that_does_not_repeat_is_one_inference(saved):
    trace = json.loads(text_of("pytorch-plain"))
    next(x for x in trace["traceEvents"] if x["name"] == "aten::relu")["name"] = "aten::gelu"
    (network,) = networks_of(saved(trace))
    assert (network.inferences, [x.count for x in network.layers]) == (1, [3, 1, 3, 3, 2])


def test_the_first_pytorch_operator_whose_shapes_change_gives_the_sizes(saved):
    trace = json.loads(text_of("pytorch-plain"))
    for rows, event in enumerate((x for x in trace["traceEvents"] if x["name"] == "aten::relu"), 5):
        event["args"]["Input Dims"] = [[rows, 7]]
    (block,) = Kept(read_recording(saved(trace))).all("inferences")
    assert [list(block.sizes(index).values()) for index in range(3)] == [[5], [6], [7]]


def test_a_range_around_a_small_part_is_not_taken_for_the_inference(saved):
    trace = json.loads(text_of("pytorch-plain"))
    for event in [x for x in trace["traceEvents"] if x["name"] == "aten::flatten"]:
        trace["traceEvents"].append(event | {"cat": "user_annotation", "name": "Optimizer.step"})
    (network,) = networks_of(saved(trace))
    assert (network.name, network.inferences, len(network.layers)) == ("model", 3, 5)


def test_a_pytorch_operator_that_launches_kernels_takes_their_time(saved):
    trace = json.loads(text_of("pytorch-steps"))
    for event in [x for x in trace["traceEvents"] if x["name"] == "aten::addmm"]:
        args = {"External id": event["args"]["External id"], "device": 1}
        kernel = {"cat": "kernel", "ts": event["ts"] + 5e5, "dur": 7, "args": args}
        trace["traceEvents"] += [event | kernel] * 2
    (network,) = networks_of(saved(trace))
    assert [x.backend for x in network.layers] == ["CPU"] * 3 + ["CUDA"]
    assert network.layers[-1].total_ns == 3 * 14_000
    assert network.p50_ns > 5e8


def test_arm_nn_s_workloads_become_layers(saved):
    old, new = (networks_of(FOLDER / f"armnn-{x}.08.json.gz")[0] for x in (20, 23))
    assert [layer.name for layer in old.layers[1:3]] == ["Activation", "Activation_2"]
    assert [(x.name, x.op, x.backend) for x in new.layers[1:-1]] == [
        (name, "FullyConnected", "CpuRef") for name in ("fc0", "fc1")
    ]
    assert (old.inferences, old.total_ns, old.layers[0].count) == (3, 81_181 + 8233 + 9874, 3)
    logged = (
        f"Info: ArmNN v33.0.0\n{text_of('armnn-20.08')}\nInfo: {{\n{text_of('armnn-23.08')} Bye"
    )
    assert [network.name for network in networks_of(saved(logged.encode()))] == ["model", "model-1"]


@pytest.mark.parametrize(
    ("timer", "device"), [("Other", ENQUEUE), ("OpenClKernelTimer/0: x", "GPU")]
)
def test_arm_nn_s_gpu_rows_take_their_kernels_time_or_are_marked(saved, timer, device):
    kernel = json.dumps({timer: {"type": "Measurement", "raw": [7, 8, 9], "unit": "ms"}})[1:-1]
    old, new = 'RefActivationWorkload_Execute_#8": {', f'ClActivation_Execute_#8": {{{kernel},'
    path = saved(text_of("armnn-20.08").replace(old, new).encode())
    (block,) = Kept(read_recording(path)).all("inferences")
    assert (block.plan.workloads[1].backend, block.plan.workloads[1].device) == ("GpuAcc", device)
    assert (block.layer_ns[:, 1].tolist() == [7e6, 8e6, 9e6]) == (device == "GPU")


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_any_way_of_saving_reads_the_same(saved, path, monkeypatch):
    text, expected = gzip.decompress(path.read_bytes()).decode(), networks_of(path)
    reformatted = json.dumps(json.loads(text), indent=2, sort_keys=True).replace("\n", "\r\n")
    for data in (text.encode(), reformatted.encode("utf-8-sig"), text.encode("utf-16")):
        assert networks_of(saved(data)) == expected
    monkeypatch.setattr(json_text.Source.read, "__defaults__", (997,))
    assert networks_of(path) == expected


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", ["onnxruntime", "pytorch-steps", "armnn-23.08"])
def test_a_file_cut_anywhere_gives_what_is_whole(saved, caplog, name, pack):
    data, counts = pack(text_of(name).encode()), []
    whole = Kept(read_recording(saved(data))).column("duration_ns")
    for size in range(len(data) // 4, len(data) - 60, len(data) // 40):
        caplog.clear()
        try:
            times = Kept(read_recording(saved(data[:size]))).column("duration_ns")
        except CaptureError as error:
            times, said = [], str(error)
        else:
            said = caplog.text
        assert "cut short" in said
        assert times == whole[: len(times)]
        counts.append(len(times))
    assert counts == sorted(counts)
    assert counts[-1] >= len(whole) - 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"dur" :93', '"dur" :"93"', "malformed profile"),
        ('"dur" :93', '"dur" :NaN', "nan is not a time"),
        ('"dur" :93', '"dur" <93', "damaged near"),
        ("model_run", "other", "holds no run"),
        ('"cat"', '"category"', "not a capture, but looks like JSON"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(saved, old, new, cause):
    with pytest.raises(CaptureError, match=f"/profile: .*{cause}"):
        networks_of(saved(text_of("onnxruntime").replace(old, new).encode()))


def test_a_profile_past_a_limit_is_refused(saved, monkeypatch):
    with pytest.raises(CaptureError, match="past the limit of 16 MiB"):
        networks_of(saved(b'[{"cat": "Node", "name": "' + b"x" * (20 << 20)))
    monkeypatch.setattr(pytorch, "MAX_EVENTS", 10)
    with pytest.raises(CaptureError, match="over 10 events"):
        networks_of(FOLDER / "pytorch-plain.json.gz")


def test_the_commands_take_profiles_and_never_overwrite_one(saved, tmp_path):
    path = saved(text_of("onnxruntime").encode())
    assert json.loads(layertap("report", path, "--json").stdout)["networks"][0]["inferences"] == 5
    assert layertap("diff", path, FOLDER / "onnxruntime.json.gz").returncode == 0
    assert layertap("export", path, "--perfetto", tmp_path / "trace").returncode == 0
    assert "left as it is" in layertap("report", path, "--html", path).stderr
