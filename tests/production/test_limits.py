"""Input past each limit, and ways round them, given to the real commands under tight caps."""

import gzip
import os
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, suppress

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from layertap.pipe.wire.armnn.strings import pack_string, static_guid
from layertap.pipe.wire.armnn.timeline.messages import LABEL, RELATIONSHIP, Link
from layertap.pipe.wire.encoder import Encoder
from layertap.pipe.wire.packets import Kind, packet
from tests.support import batches
from tests.support.collect import collecting
from tests.support.networks import parsed
from tests.support.outside import eventually, layertap, program
from tests.support.prometheus import scrape

GIB = 1 << 30


@pytest.fixture
def caps(monkeypatch):
    """A prefix that allows a command 1.5 GiB and 20 s of processor time, however busy the host."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # its buffers grow with the cores
    return [program("prlimit", "util-linux"), f"--data={3 * GIB // 2}", "--cpu=20"]


@pytest.fixture
def capped(caps):
    def run(*arguments):
        command = [*caps, sys.executable, "-m", "layertap", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600)

    return run


def assert_refused(result, cause):
    said = [line for line in result.stderr.splitlines() if "layertap: compiling" not in line]
    assert (result.returncode, len(said)) == (1, 1), result.stderr
    assert said[0].startswith("layertap: error: ") and cause in said[0]


def each(template, count, separator=" "):
    return separator.join(template.format(i=i, next=i + 1) for i in range(count))


def summing(count, body="", **constants):
    """y is x and the largest element of each of c0, c1... A constant is thus never dead code."""
    steps = each("m{i} = ReduceMax (p{i})  s{next} = Add (s{i}, m{i})", count)
    uses = each("p{i} = Add (c{i}, x)", count)
    text = f"{body}  {uses}  s0 = Identity (x)  {steps}  y = Identity (s{count})"
    return parsed(f"g (float[1] x) => (float[1] y) {{ {text} }}", **constants)


def one_tensor():
    return summing(1, "c0 = ConstantOfShape (n)", n=[5 * GIB])


def working_memory():
    """Each is under the limit for a tensor, and all are needed at once."""
    body = (
        each("e{i} = Expand (x, n)  a{i} = Neg (e{i})", 8)
        + f" t = Sum ({each('a{i}', 8, ',')})  y = ReduceMax (t)"
    )
    return parsed(f"g (float[1] x) => (float[1] y) {{ {body} }}", n=[3 * GIB])


def inputs_and_outputs():
    """Nothing lies between them, so that no arena is needed."""
    ends = (each(f"float[{3 * GIB}] {name}{{i}}", 4, ",") for name in "xy")
    return parsed("g ({}) => ({}) {{ {} }}".format(*ends, each("y{i} = Neg (x{i})", 4)))


def large_input():
    return parsed(f"g (float[{GIB}] x) => (float[1] y) {{ y = ReduceMax (x) }}")


def large_output():
    return parsed("g (float[1] x) => (float[?] y) { y = Expand (x, n) }", n=[GIB])


def size_from_the_data():
    body = """z = Mul (x, zero)  w = Cast <to = 7> (z)  size = Add (w, n)  y = Expand (x, size)"""
    return parsed(f"g (float[1] x) => (float[?] y) {{ {body} }}", n=[100 * GIB], zero=0.0)


def only_outputs(body, **constants):
    ends = each("float[?] c{i}", body.count("="), ",")
    return parsed(f"g (float[1] x) => ({ends}) {{ {body} }}", **constants)


def many_folds():
    """Each result is just small enough to be folded, and together they are 100 GB."""
    return only_outputs(each("c{i} = ConstantOfShape (n)", 400), n=[63_000_000])


def growing_folds():
    """Each result is four times its operand, which a single fold is allowed."""
    body = "c0 = ConstantOfShape (n) " + each("c{next} = Tile (c{i}, four)", 5)
    return parsed(f"g (float[1] x) => (float[?] c5) {{ {body} }}", n=[1 << 24], four=[4])


def fold_of_unknown_size():
    """Shape inference cannot say what this makes: 8 bytes for each axis of each element."""
    ones = numpy_helper.from_array(np.array([True]))
    body = "c = ConstantOfShape (n)  y = NonZero (c)"
    model = parsed(f"g (float[1] x) => (int64[?,?] y) {{ {body} }}", n=[1] * 30 + [1 << 26])
    model.graph.node[0].attribute.append(helper.make_attribute("value", ones))
    return model


def sparse_weights():
    model, value = summing(50), np.ones(1, np.float32)
    for i in range(50):
        stored = numpy_helper.from_array(value, f"c{i}"), numpy_helper.from_array(np.array([0]))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*stored, [GIB // 8]))
    return model


def one_file_many_times():
    model = summing(1)
    for i in range(4000):
        weight = model.graph.initializer.add(name=f"c{i}", dims=[1 << 18])
        weight.data_type, weight.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="weights.bin")
    return model


def calling(main, bodies):
    header = '<domain: "my", opset_import: ["": 17, "my": 1]>'
    functions = " ".join(f"{header} f{i} (a) => (b) {{ {x} }}" for i, x in enumerate(bodies))
    return parsed(f"g (float[1] x) => (float[1] y) {{ {main} }} {functions}", domains=', "my": 1')


def nested_subgraphs():
    body = "y = Abs (x)"
    for _ in range(25):
        branches = f"then_branch = a () => (y) {{ {body} }}, else_branch = b () => (x) {{ }}"
        body = f"y = If (go) <{branches}>"
    return parsed(f"g (float[1] x, bool go) => (float[1] y) {{ {body} }}")


def nested_functions():
    """The innermost is met first, so that no single walk of the calls goes deep."""
    main = each("t{i} = my.f{i} (x)", 90) + " y = my.f89 (x)"
    return calling(main, ["b = Abs (a)", *(f"b = my.f{i} (a)" for i in range(89))])


def doubling_functions(levels=22):
    twice = (f"t = my.f{i} (a)  b = my.f{i} (t)" for i in range(levels))
    return calling(
        f"y = my.f{levels} (x)", ["c = Constant <value = float {1}> ()  b = Max (a, c)", *twice]
    )


def weight_in_a_function():
    """Few enough nodes, but each call would get a copy of 1 MB."""
    model, weight = doubling_functions(16), numpy_helper.from_array(np.ones(1 << 18, np.float32))
    model.functions[0].node[0].attribute[0].t.CopyFrom(weight)
    return model


def weight_given_to_a_function():
    """The same, but the weight is an attribute that each call hands on."""
    model, weight = doubling_functions(16), numpy_helper.from_array(np.ones(1 << 18, np.float32))
    model.graph.node[0].attribute.append(helper.make_attribute("value", weight))
    for function in model.functions:
        function.attribute.append("value")
        for node in function.node:
            if node.op_type != "Max":
                del node.attribute[:]
                node.attribute.add(
                    name="value", ref_attr_name="value", type=onnx.AttributeProto.TENSOR
                )
    return model


MODELS = {
    one_tensor: "the limit is 16 GiB a tensor",
    working_memory: "the limit is 64 GiB",
    inputs_and_outputs: "the limit is 64 GiB",
    large_input: "out of memory",
    large_output: "out of memory",
    size_from_the_data: "out of memory",
    many_folds: "the limit is 64 GiB",
    growing_folds: "the limit is 16 GiB a tensor",
    fold_of_unknown_size: "(NonZero) failed",
    sparse_weights: "more than its files hold",
    one_file_many_times: "more than its files hold",
    nested_subgraphs: "nest deeper than the limit, 24",
    nested_functions: "nest deeper than the limit, 24",
    doubling_functions: "more nodes than the limit",
    weight_in_a_function: "its functions would expand",
    weight_given_to_a_function: "its functions would expand",
}


@pytest.mark.parametrize("make", MODELS, ids=lambda make: make.__name__)
def test_a_small_model_that_asks_for_too_much(capped, tmp_path, make):
    onnx.save(make(), tmp_path / "model.onnx")
    (tmp_path / "weights.bin").write_bytes(bytes(1 << 20))
    result = capped("run", tmp_path / "model.onnx", "--iterations", 1, "--backends", "CpuRef")
    assert_refused(result, MODELS[make])


def test_cpu_acc_s_arena_has_the_same_limit(capped, tmp_path):
    onnx.save(working_memory(), tmp_path / "model.onnx")
    assert_refused(capped("run", tmp_path / "model.onnx", "--threads", 1), "the limit is 64 GiB")


def test_a_model_file_past_the_limit_is_not_read(capped, tmp_path):
    (path := tmp_path / "model.onnx").touch()
    os.truncate(path, 3 * GIB)
    assert_refused(capped("run", path), "limit of 2 GiB")


def opening(compact=False):
    encoder = Encoder(batches.process())
    return encoder.metadata() + encoder.use_compact() * compact + encoder.start_timeline()


def test_a_capture_that_decompresses_to_gigabytes(capped, tmp_path):
    metadata = gzip.compress(Encoder(batches.process()).metadata())
    zeros = gzip.compress(packet(Kind.TIMELINE, bytes(1 << 16)) * 128)
    (path := tmp_path / "capture.gz").write_bytes(metadata + zeros * 500)
    assert_refused(capped("report", path), "expands over 500 times")


@pytest.mark.parametrize(
    ("start", "filler", "cause"),
    [
        (b'[{"cat": "Session"}, ', b" ", "expands over 500 times"),
        (b'{"ArmNN": {"name": "', b"x", "expands over 500 times"),
        (b'{"schemaVersion": 1, "traceEvents": ', b"[", "malformed profile"),
    ],
)
def test_a_profile_that_decompresses_to_gigabytes(capped, tmp_path, start, filler, cause):
    body = gzip.compress(filler * (8 << 20))
    (path := tmp_path / "profile.gz").write_bytes(gzip.compress(start) + body * 500)
    assert_refused(capped("report", path), cause)


def label(text):
    return packet(Kind.TIMELINE, struct.pack("<Iq", LABEL, 7) + pack_string(text))


def naming(entities):
    """Packets that give each of these entities that label as its name."""
    messages = np.zeros(len(entities), "<u4, <u4, <i8, <i8, <i8, <i8")
    messages[:] = RELATIONSHIP, Link.LABEL, 1, 0, 7, static_guid("name")
    messages["f3"] = entities
    return b"".join(packet(Kind.TIMELINE, x.tobytes()) for x in messages.reshape(-1, 1000))


STREAMS = {
    "past the limit of 65536": lambda: opening() + struct.pack("<II", Kind.TIMELINE, 4 * GIB - 1),
    "past the limit of 16777216": lambda: (
        opening(True) + struct.pack("<II", Kind.COMPACT_BATCH, GIB)
    ),
    "a string of 5001 bytes": lambda: opening() + label("a" * 5000),
    "labels take more than 256 MiB": lambda: opening() + label("a" * 4000) + naming([1] * 70_000),
    "more than 1000000 entities": lambda: opening() + label("a") + naming(np.arange(1_001_000)),
}


def test_a_collector_cuts_off_each_peer_past_a_limit_and_goes_on(caps, tmp_path):
    address, model = tmp_path / "socket", tmp_path / "model.onnx"
    onnx.save(parsed("g (float[1] x) => (float[1] y) { y = Abs (x) }"), model)
    with collecting("--listen", address, prefix=caps) as collector:
        for cause, stream in STREAMS.items():
            with socket.socket(socket.AF_UNIX) as peer, suppress(ConnectionError):
                peer.settimeout(120)
                peer.connect(str(address))
                peer.sendall(stream())
                while peer.recv(1 << 16):
                    pass
            assert cause in collector.stderr.readline()
        run = layertap(
            "run", model, "--backends", "CpuRef", "--iterations", 5, "--connect", address
        )
        assert run.returncode == 0
        eventually(lambda: scrape(collector.url).total("inference_duration_seconds_count") == 5)


def test_clients_past_the_limit_wait_and_are_then_served(caps, tmp_path):
    def accepted():
        return scrape(collector.url).total("collector_events_total", event="accepted")

    address = tmp_path / "socket"
    with collecting("--listen", address, prefix=caps) as collector, ExitStack() as stack:
        peers = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(520)]
        for peer in peers:
            peer.connect(str(address))
            peer.sendall(opening())
        assert "512 clients are the limit" in collector.stderr.readline()
        assert accepted() == 512
        for peer in peers[:8]:
            peer.close()
        eventually(lambda: accepted() == 520)
