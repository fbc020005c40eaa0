"""The onnxruntime tap, on the real onnxruntime, in programs that know nothing of layertap."""

import json
import os
import shutil
from pathlib import Path

import onnxruntime
import pytest

from layertap.pipe.model import facts
from tests.support.networks import floats, parsed
from tests.support.outside import layertap
from tests.support.taps import record, without_layertap

DENSE = """g (float[batch,length,8] x) => (float[batch,length,4] y) {
    ["/block/dense/MatMul"] h = MatMul (x, w)  ["/block/act/Tanh"] y = Tanh (h) }"""
LOOP = """g (float[96,96] x, int64 n, bool c) => (float[96,96] z) {
    a = MatMul (x, x)  b = Tanh (a)
    y = If (c) <then_branch = t () => (float[96,96] p) { [yes] p = Relu (b) },
                else_branch = e () => (float[96,96] q) { [no] q = Neg (b) }>
    go = Constant <value = bool {1}> ()
    z = Loop (n, go, y) <body = l (int64 i, bool k, float[96,96] v) => (bool k2, float[96,96] w) {
        [more] k2 = Identity (k)  [step] w = MatMul (v, x) }> }"""
OPENING = """
    import hashlib, numpy as np, onnxruntime as ort
    ort.set_default_logger_severity(4)
    def load(path, providers=None, **settings):
        options = ort.SessionOptions()
        for name, value in {"intra_op_num_threads": 1, **settings}.items():
            setattr(options, name, value)
        return ort.InferenceSession(path, options, providers)
    def x(batch=1, length=3):
        return {"x": np.random.default_rng(0).random((batch, length, 8), np.float32)}
    def show(results):
        print(hashlib.sha1(results[0].tobytes()).hexdigest())
"""
NAMES = "dense ways own_options shared_options profiled gpu threads quick other/dense"


def with_models(folder):
    (folder / "loop.onnx").write_bytes(parsed(LOOP).SerializeToString())
    for name in NAMES.split():
        path = folder / f"{name}.onnx"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(parsed(DENSE, w=floats(8, 4)).SerializeToString())
    return folder


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    program = """
        import os, random, threading, warnings
        warnings.simplefilter("ignore")
        random.seed(1)
        dense = load("dense.onnx")
        for index in range(60):
            show(dense.run(None, x(1 + index // 50, 3 + index % 10)))
        for wrong in {"x": np.ones((1, 3, 7), "f")}, {}, None:
            try:
                dense.run(None, wrong)
            except Exception as error:
                print(type(error), error, error.__context__)
        print(random.random(), sorted(vars(dense)), dense.run.__doc__)
        show(load("other/dense.onnx").run(input_feed={"x": x()["x"].tolist()}, output_names=["y"]))

        ways, value = load("ways.onnx"), ort.OrtValue.ortvalue_from_numpy(x()["x"])
        binding = ways.io_binding()
        binding.bind_cpu_input("x", x()["x"]), binding.bind_output("y")
        ways.run_with_iobinding(binding), show(binding.copy_outputs_to_cpu())
        show([ways.run_with_ort_values(None, {"x": value})[0].numpy()])
        show(ways.run(None, {"x": value}))
        finished, waiting = threading.Event(), load("ways.onnx", intra_op_num_threads=2)
        feed = x()
        waiting.run_async(None, feed, lambda y, *_: (show(y), finished.set()), None)
        finished.wait()

        own, options = load("own_options.onnx"), ort.RunOptions()
        for index in range(20):
            options.terminate = index == 19
            try:
                show(own.run(None, x(), options))
            except Exception as error:
                print(error)
        options.terminate = False
        other = threading.Thread(target=load("shared_options.onnx").run, args=(None, x(), options))
        other.start(), other.join()
        print([name for name in os.listdir() if name.endswith(".json")])
        profiled = load("profiled.onnx", enable_profiling=True)
        show(profiled.run(None, x()))
        print(open(path := profiled.end_profiling()).read().count("_kernel_time"), os.unlink(path))
        show(load("gpu.onnx", ["CUDAExecutionProvider", "CPUExecutionProvider"]).run(None, x()))

        shared = load("threads.onnx")
        work = lambda: [shared.run(None, x()) for _ in range(100)]
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]

        quick = load("quick.onnx")
        for index in range(600):
            try:
                quick.run(["y" if index % 100 < 99 else "absent"], x())
            except Exception as error:
                print(type(error), error)
    """
    return record(with_models(tmp_path_factory.mktemp("onnxruntime")), OPENING, program)


def test_results_exceptions_and_random_numbers_are_as_without_the_tap(recorded):
    assert recorded.done.stdout == without_layertap(recorded.folder.parent)


def test_every_call_is_counted_however_it_is_made(recorded):
    counts = {name: (x.inferences, x.failures) for name, x in recorded.networks.items()}
    single = dict.fromkeys(("dense#2", "shared_options", "profiled", "gpu"), (1, 0))
    single["own_options"] = 20, 1
    assert (
        counts
        == {"dense": (63, 3), "ways": (4, 0), "threads": (400, 0), "quick": (600, 6)} | single
    )
    errors = {name for runs in recorded.runs("dense") for name in runs.errors.values()}
    assert errors == {"InvalidArgument", "ValueError", "AttributeError"}
    assert len({x for runs in recorded.runs("threads") for x in runs.thread_id.tolist()}) == 4


def test_rows_have_operator_provider_module_and_flops(recorded):
    dense, act = recorded.networks["dense"].layers
    assert (dense.op, dense.backend, dense.module) == ("MatMul", "CPU", "block.dense")
    assert (act.op, act.module, act.count) == ("Tanh", "block.act", 60)
    tokens = sum((1 + index // 50) * (3 + index % 10) for index in range(60))
    assert dense.flops == 2 * 8 * 4 * tokens // 60
    assert dense.bytes == 4 * (8 + 4) * tokens // 60 + 4 * 8 * 4
    assert 0 < dense.measured < dense.count
    assert recorded.settings("dense")["intra_op_num_threads"] == "1"


def test_every_call_has_its_sizes_under_the_model_s_own_names(recorded):
    from layertap.pipe.model.structure import input_shapes_at

    shapes = {
        int(runs.sequence[index]): input_shapes_at(runs.plan, runs.sizes(index))
        for runs in recorded.runs("dense")
        for index in range(len(runs))
    }
    assert [shapes[n] for n in range(60)] == [
        (("x", (1 + n // 50, 3 + n % 10, 8)),) for n in range(60)
    ]
    assert ("batch", "length") in {runs.plan.symbols for runs in recorded.runs("dense")}


def test_exactly_the_calls_with_layer_times_are_marked_as_sampled(recorded):
    for runs in recorded.runs("threads"):
        assert (runs.fact(facts.SAMPLED) == (runs.layer_ns.max(axis=1, initial=-1) >= 0)).all()
    assert 0 < sum(recorded.fact("threads", facts.SAMPLED)) < 40


def test_a_sampled_call_counts_the_abnormal_values_in_its_inputs(tmp_path):
    with_models(tmp_path)
    program = """
        session, feed = load("dense.onnx"), x()
        session.run(None, feed)
        feed["x"][0, 0, :4] = np.nan, -np.inf, 1e-40, 0
        session.run(None, feed)
    """
    recording = record(tmp_path, OPENING, program, options=("--budget", "100%"))
    assert recording.fact("dense", facts.ABNORMAL_VALUES) == [0, 3]


def test_subgraphs_nest_repeat_and_may_not_run(tmp_path):
    program = """
        loop = load("loop.onnx")
        for index in range(5):
            feed = {"x": np.eye(96, dtype="f"), "n": np.array(3), "c": np.array(index < 4)}
            show(loop.run(None, feed))
    """
    recorded = record(with_models(tmp_path), OPENING, program, options=["--budget", "100%"])
    layers = recorded.layers("loop")
    assert (layers["step"].parent, layers["step"].count) == ("z", 15)
    assert [(layers[name].parent, layers[name].count) for name in ("yes", "no")] == [
        ("y", 4),
        ("y", 1),
    ]
    assert sum(layer.total_ns for layer in layers.values()) <= recorded.networks["loop"].total_ns


def test_a_long_profile_is_read_whole_and_leaves_no_objects_to_collect(tmp_path):
    nodes = " ".join(f"[n{at}] x{at + 1} = Tanh (x{at})" for at in range(500))
    model = parsed(f"g (float[2] x0) => (float[2] x500) {{ {nodes} }}")
    (tmp_path / "long.onnx").write_bytes(model.SerializeToString())
    program = """
        import gc
        from layertap.taps.recording.tap_service import tap_service
        session = load("long.onnx")
        for count in 2, 40:
            before = gc.get_stats()[0]["collections"]
            for _ in range(count):
                session.run(None, {"x0": np.ones(2, "f")})
            tap_service._service.flush()
        print(gc.get_stats()[0]["collections"] - before)
    """
    recorded = record(tmp_path, OPENING, program, options=["--budget", "100%"])
    assert [layer.measured for layer in recorded.networks["long"].layers] == [42] * 500
    assert int(recorded.done.stdout) < 40


def test_a_call_with_run_options_of_its_own_is_sampled(recorded):
    assert 1 < recorded.networks["own_options"].layers[0].measured < 19


def test_a_node_left_to_the_cpu_is_a_fallback(recorded):
    assert [x.backend for x in recorded.networks["gpu"].layers[0].fallbacks] == ["CUDA"]
    assert recorded.networks["dense"].layers[0].fallbacks == ()
    explained = layertap("explain", recorded.folder).stdout
    assert "Next: Install a build that has CUDA" in explained


@pytest.mark.parametrize(
    ("name", "why"), [("shared_options", "RunOptions"), ("profiled", "own prof")]
)
def test_a_call_that_cannot_be_sampled_is_timed_whole_and_says_why(recorded, name, why):
    assert recorded.networks[name].total_ns > 0
    assert recorded.networks[name].layers == ()
    assert why in recorded.settings(name)["layers_not_timed"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_child_has_a_capture_and_the_folder_opens(tmp_path, method):
    program = f"""
        import multiprocessing
        dense = load("dense.onnx")
        def work(count):
            for _ in range(count):
                dense.run(None, x())
        if __name__ == "__main__":
            work(7)
            context = multiprocessing.get_context("{method}")
            children = [context.Process(target=work, args=(n,)) for n in (40, 50)]
            [child.start() for child in children], [child.join() for child in children]
    """
    recorded = record(with_models(tmp_path), OPENING, program)
    assert len(list(recorded.folder.iterdir())) == 3
    assert recorded.networks["dense"].layers[0].count == 97
    assert "dense: 97 calls" in recorded.done.stderr
    if method == "fork":
        assert "97 inferences" in layertap("report", recorded.folder).stdout
        assert "/block/act/Tanh" in layertap("diff", recorded.folder, recorded.folder).stdout


def test_a_child_that_ends_by_os_exit_loses_no_call(tmp_path):
    program = """
        import os, pickle
        dense = load("dense.onnx")
        if os.fork() == 0:
            for _ in range(30):
                dense.run(None, x())
            pickle.loads(pickle.dumps(os._exit))(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    recorded = record(with_models(tmp_path), OPENING, program)
    assert (recorded.done.stdout, recorded.networks["dense"].inferences) == ("3\n", 30)


def test_a_signal_handler_s_exception_is_never_swallowed(tmp_path):
    program = """
        import gc, signal, traceback
        def time_out(_, frame):
            global has_fired
            has_fired = [f"{x.f_code.co_name}:{n}" for x, n in traceback.walk_stack(frame)]
            raise RuntimeError("timed out")
        signal.signal(signal.SIGALRM, time_out)
        dense = load("dense.onnx")
        dense.disable_fallback()
        gc.freeze()
        for index in range(400):
            gc.collect()  # Python itself drops what is raised in the last timeout's finalizers
            has_fired, feed = False, {"x": x(1, 1 + index)["x"].tolist()[:1]}
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-6 * (1 + index))
                while not has_fired:
                    dense.run(None, feed if index % 2 else x())
                print("swallowed in", has_fired)
            except Exception:
                pass
    """
    recorded = record(with_models(tmp_path), OPENING, program, options=["--budget", "20%"])
    assert recorded.done.stdout == ""
    assert not any(recorded.batches[-1].in_flight.values())


@pytest.mark.parametrize("budget", ["0%", "1%"])
def test_diff_compares_the_calls_that_sampling_did_not_slow(tmp_path, budget):
    program = """
        dense = load("dense.onnx")
        for index in range(300):
            dense.run(None, x(1, 3 + index % 2))
    """
    recorded = record(with_models(tmp_path), OPENING, program, options=["--budget", budget])
    page, folder = tmp_path / "diff.html", recorded.folder
    answer = layertap("diff", "--json", "--html", page, folder, folder)
    (network,) = json.loads(answer.stdout)["networks"]
    assert network["before_ns"] == pytest.approx(recorded.networks["dense"].p50_ns, rel=0.5)
    assert (network["delta_ns"], len(network["layers"])) == (0, 2 * (budget == "1%"))


def test_explain_names_a_node_that_became_slower(tmp_path):
    graph = """g (float[96,96] x, float e) => (float[96,96] z) {
        a = MatMul (x, x)  b = Tanh (a)  c = MatMul (b, x)  d = Sigmoid (c)
        [power] p = Pow (d, e)  q = MatMul (p, x)  r = Softmax (q)  z = MatMul (r, x) }"""
    (tmp_path / "slowed.onnx").write_bytes(parsed(graph).SerializeToString())
    program = """
        slowed, x = load("slowed.onnx"), np.eye(96, dtype="f")
        for index in range(4000):  # onnxruntime has a short cut for a square
            slowed.run(None, {"x": x, "e": np.array(2 if index < 2000 else 2.5, "f")})
    """
    recorded = record(tmp_path, OPENING, program)
    findings = json.loads(layertap("explain", "--json", recorded.folder).stdout)["findings"]
    assert ("layer_slower", "power") in [(each["cause"], each["layer"]) for each in findings]


@pytest.mark.parametrize("second", ["first.onnx", "second.onnx"])
def test_explain_names_the_layer_that_a_new_version_widened(tmp_path, second):
    """The lengths never repeat, and the new file has the old one's name or another."""
    graph = """g (float[1,length,8] x) => (float[1,length,128] z) {
        a = MatMul (x, u)  b = Tanh (a)  c = MatMul (b, v)  d = Softmax (c)  e = MatMul (d, v)
        [wide] p = MatMul (e, w)  z = Slice (p, start, end, axis) }"""
    fixed = {"u": floats(8, 128), "v": floats(128, 128), "start": [0], "end": [128], "axis": [2]}
    for name, width in ("first", 256), ("wider", 2048):
        model = parsed(graph, w=floats(128, width), **fixed)
        (tmp_path / f"{name}.onnx").write_bytes(model.SerializeToString())
    program = f"""
        import os
        for path, parity in ("first.onnx", 0), ({second!r}, 1):
            if parity:
                os.replace("wider.onnx", path)
            session = load(path)
            for length in np.random.default_rng(0).integers(50, 100, 200):
                session.run(None, x(1, 2 * length + parity))
    """
    recorded = record(tmp_path, OPENING, program, options=("--budget", "100%"))
    findings = json.loads(layertap("explain", "--json", recorded.folder).stdout)["findings"]
    (named,) = (each for each in findings if "wide" in each["summary"])
    assert (named["cause"], named["kind"]) in {
        ("layer_slower", "more_work"),
        ("model_changed", None),
    }
    assert named["network"] == Path(second).stem
    if second == "first.onnx":
        assert any("the file's hash" in each["summary"] for each in findings)


def build_with_library(folder, library):
    """The installed onnxruntime, with other bytes for the C library, which Python does not use."""
    real, copy = Path(onnxruntime.__path__[0]), folder / "site" / "onnxruntime"
    shutil.copytree(real, copy, copy_function=os.symlink)
    for path in copy.glob("capi/libonnxruntime.so*"):
        path.unlink()
        path.write_bytes(library(real / "capi" / path.name))
    return os.pathsep.join([str(copy.parent), os.environ.get("PYTHONPATH", "")])


@pytest.mark.parametrize(
    ("library", "why"),
    [
        pytest.param(lambda real: b"no library", "libonnxruntime", id="refuses"),
        pytest.param(lambda real: real.open("rb").read(1 << 16), "crashed with SIG", id="crashes"),
    ],
)
def test_a_build_that_fails_the_proof_is_timed_whole(tmp_path, library, why):
    path = build_with_library(with_models(tmp_path), library)
    program = """
        dense = load("dense.onnx")
        for length in range(1, 21):
            show(dense.run(None, x(1, length)))
    """
    proofs = tmp_path / "proofs"
    recorded = record(tmp_path, OPENING, program, PYTHONPATH=path, LAYERTAP_PROOFS=str(proofs))
    assert recorded.done.stdout == without_layertap(tmp_path)
    assert (recorded.networks["dense"].inferences, recorded.networks["dense"].layers) == (20, ())
    assert recorded.fact("dense", "size.length")[-1] == 20
    assert why in recorded.settings("dense")["layers_not_timed"]
    assert why in recorded.done.stderr
    assert why in layertap("report", recorded.folder).stdout
    (verdict,) = proofs.iterdir()
    assert why in verdict.read_text()
