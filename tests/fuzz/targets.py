"""Our parsers as fuzzing targets. Each may raise a LayertapError, and nothing else."""

import gzip
import itertools
import re
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from layertap.cli.inputs.model_inputs import feeds_for
from layertap.errors import LayertapError
from layertap.pipe import ProfilingOptions
from layertap.pipe.capture.format import FIELDS, HEADER_BYTES, pack_frame
from layertap.pipe.capture.frames import find_header
from layertap.pipe.statistics import Statistics
from layertap.pipe.wire.armnn.commands import CommandReader
from layertap.pipe.wire.armnn.timeline.scanner import scan
from layertap.pipe.wire.decoder import Decoder
from layertap.pipe.wire.encoder import Encoder
from layertap.runtime import InferenceSession, load_model, optimize
from layertap.runtime.backends.gpu_acc.tuning.heuristics import Heuristics
from layertap.runtime.backends.gpu_acc.tuning.tuning_file import TuningFile, TuningIdentity
from layertap.runtime.planning import plan
from layertap.taps.profiles import read_recording
from tests.support import batches as make
from tests.support.guard_pages import guard_pages
from tests.support.outside import ROOT
from tests.support.pipe import RECORDINGS, encode, version_1_stream
from tests.support.random_layers import Case
from tests.support.random_operators import FAMILIES
from tests.support.tflite_cases import CASES

LARGEST_TENSOR = 200_000
"""A model with a larger one is imported and optimised, but not run: that would only be slow."""
WORKING_BYTES = 512 << 20
"""In place of the stated limit, which lies past the fuzzer's own."""
AWKWARD = 0, 1, 2, 3, 5, 7, 8, 17, 255, -1, -2, -9, 2**31 - 1, -(2**31), 2**32, 2**63 - 1, -(2**63)


def flip_bytes(data, random):
    changed = bytearray(data or b"\0")
    for _ in range(random.choice([1, 1, 2, 8])):
        at = random.randrange(len(changed))
        word = (random.choice(AWKWARD) % 2**32).to_bytes(4, "little")
        patch = random.choice([random.randbytes(1), word[:1], word])
        changed[at : at + len(patch)] = patch
    return bytes(changed[: random.randrange(len(changed))] if random.random() < 0.1 else changed)


def change_frame(data, random):
    """Damage behind a capture's checksums: in a frame's header, its body or its unzipped text."""
    start = find_header(data, random.randrange(len(data) + 1))
    if start < 0 or random.random() < 0.2:
        return flip_bytes(data, random)
    _, *fields, size, _ = FIELDS.unpack_from(data, start)
    end = start + HEADER_BYTES + size
    body = data[start + HEADER_BYTES : end]
    if random.random() < 0.2:
        fields[random.randrange(3)] = random.choice(AWKWARD) % 2**32
    else:
        try:
            body = zlib.compress(change_json(zlib.decompress(body), random))
        except zlib.error:
            body = flip_bytes(body, random)
    return data[:start] + pack_frame(*fields, body) + data[end:]


def change_json(data, random):
    """Damage that leaves JSON valid: a number or a string becomes another value."""
    values = list(re.finditer(rb'"[^"]*"(?! ?:)|-?\b\d[\d.]*', data))
    if not values or random.random() < 0.1:
        return flip_bytes(data, random)
    chosen = random.choice(values)
    others = b"null", b"[]", b"{}", b'""', b"[[1]]", b"1e999", b"NaN", b"0.5", b'"\\ud800"'
    number = b"%d" % random.choice(AWKWARD)
    value = random.choice([random.choice(others), random.choice(values)[0], number])
    return data[: chosen.start()] + value + data[chosen.end() :]


def change_numbers(data, random):
    """Damage that leaves the protobuf valid: sizes, attributes, operands and operators."""
    try:
        graph = (model := onnx.ModelProto.FromString(data)).graph
    except DecodeError:
        return flip_bytes(data, random)
    attributes = [entry for node in graph.node for entry in node.attribute]
    sizes = [size for end in graph.input for size in end.type.tensor_type.shape.dim]
    lists = [x for x in (*(a.ints for a in attributes), *(t.dims for t in graph.initializer)) if x]
    operands = [t for t in graph.initializer if t.data_type == t.INT64 and len(t.raw_data) >= 8]
    number, kind = random.choice(AWKWARD), random.randrange(6)
    if kind == 0 and sizes:
        random.choice(sizes).dim_value = number
    elif kind == 1 and lists:
        chosen = random.choice(lists)
        chosen[random.randrange(len(chosen))] = number
    elif kind == 2 and attributes:
        random.choice(attributes).i = number
    elif kind == 3 and operands:
        tensor = random.choice(operands)
        at, raw = 8 * random.randrange(len(tensor.raw_data) // 8), tensor.raw_data
        tensor.raw_data = raw[:at] + number.to_bytes(8, "little", signed=True) + raw[at + 8 :]
    elif kind == 4 and graph.node:
        random.choice(graph.node).op_type = random.choice(OPERATORS)
    else:
        return flip_bytes(data, random)
    return model.SerializeToString()


OPERATORS = sorted({x.name for x in onnx.defs.get_all_schemas() if not x.domain} - {"Loop"})


def wire(data, scanner=None):
    decoder, statistics = Decoder(), Statistics()
    decoder.scanner = scanner
    half = len(data) // 2
    with suppress(LayertapError):
        for batch in itertools.chain(decoder.feed(data[:half]), decoder.feed(data[half:])):
            statistics.write(batch)
    for batch in decoder.finish():
        statistics.write(batch)
    statistics.to_json()


def commands(data):
    list(CommandReader().feed(data))


def _in_a_file(read):
    def run(data):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(data)
            read(Path(file.name))

    return run


def capture(path):
    statistics = Statistics()
    for batch in read_recording(path, merged=True):
        statistics.write(batch)
    statistics.to_json()


def tuning(path):
    TuningFile(path, TuningIdentity(*TuningIdentity._fields)).load()
    Heuristics.load(path)


def model(data):
    """Whatever loads must run with no kernel touching memory outside its buffers."""
    graph = load_model(data)
    tensors = optimize(graph).tensors.values()
    if all(t.is_static and np.prod(np.maximum(t.dims, 1.0)) <= LARGEST_TENSOR for t in tensors):
        options = {"threads": 1, "profiling": ProfilingOptions(enabled=False)}
        with (
            patch.object(plan, "MAX_WORKING_BYTES", WORKING_BYTES),
            guard_pages(at_end=len(data) % 2),
            InferenceSession(graph, **options) as session,
        ):
            session.run(None, feeds_for(graph.inputs, [], []))


def _files(*patterns, under=RECORDINGS):
    return [path.read_bytes() for pattern in patterns for path in sorted(under.rglob(pattern))]


def _captures():
    files = _files("*.ltap", "forwarded.bin", "simple.runtime.bin")
    return [*files, *(gzip.compress(file, mtime=0) for file in files[:2])]


def _profiles():
    return list(map(gzip.decompress, _files("*.gz", under=ROOT / "tests/taps/profiles")))


def _standard_streams():
    """Arm NN's, and what we send to a profiler that is not layertap."""
    first, other = make.plan(), make.plan("xy", network="other")
    runs = make.inferences(first, 3, 9), make.inferences(other, 3, 9, errors={1: "KeyError"})
    encoder = Encoder((batch := make.batch(*runs)).process)
    pieces = (piece.data for piece in encoder.encode(batch))
    ours = b"".join([encoder.metadata(), encoder.start_timeline(), *pieces])
    return [ours, *_files("*.runtime.bin", "from-client.bin")]


def _streams():
    return [version_1_stream(), encode(*make.every_feature(), compact=2), *_standard_streams()]


def _onnx_models():
    cases = ((Case(seed), family) for seed in range(6) for family in FAMILIES)
    return [case.finish(family(case)).model() for case, family in cases]


@dataclass(frozen=True)
class Target:
    read: Callable
    seeds: Callable
    mutate: Callable = flip_bytes

    def run(self, data):
        with suppress(LayertapError):
            self.read(data)


TARGETS = {
    "wire": Target(wire, _streams),
    "scanner": Target(partial(wire, scanner=scan), _standard_streams),
    "commands": Target(commands, lambda: _files("*.profiler.bin", "to-client*.bin")),
    "capture": Target(_in_a_file(capture), _captures, change_frame),
    "profile": Target(_in_a_file(capture), _profiles, change_json),
    "tuning": Target(_in_a_file(tuning), lambda: _files("*.json", under=ROOT / "tests/runtime")),
    "onnx": Target(model, _onnx_models, change_numbers),
    "tflite": Target(model, lambda: [bytes(case()) for case in list(CASES.values())[::5]]),
}
