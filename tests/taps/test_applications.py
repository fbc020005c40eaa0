"""Published applications, unedited: tapped on onnxruntime, and moved to our runtime.

The light ones are among the test dependencies. The others run wherever they are installed.
"""

import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import pytest

from tests.support.networks import floats, parsed
from tests.support.taps import Recording, installed, record, without_layertap, write_program

OPENING = """
    import json, numpy as np
    def show(exact, close=()):
        print(json.dumps([exact, np.ravel(close).tolist()]))
    def picture(lines, width):
        from PIL import Image, ImageDraw, ImageFont
        image = Image.new("RGB", (width, 56 * len(lines)), "white")
        for at, line in enumerate(lines):
            ImageDraw.Draw(image).text((12, 8 + 56 * at), line, "black", ImageFont.load_default(32))
        return image
    def speech(text):
        from huggingface_hub import hf_hub_download
        from piper import PiperVoice, SynthesisConfig
        path = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        files = [hf_hub_download("rhasspy/piper-voices", path + end) for end in ("", ".json")]
        steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)
        return next(iter(PiperVoice.load(*files).synthesize(text, steady))).audio_float_array
"""
MAGIKA = r"""
    from magika import Magika
    magika = Magika()
    for content in b"import os\nprint(os.getcwd())\n" * 5, b"<html><p>Some text</p></html>" * 3:
        result = magika.identify_bytes(content)
        show(result.output.label, result.score)
"""
RAPIDOCR = """
    from rapidocr import RapidOCR
    engine = RapidOCR(params={"Global.log_level": "error", "Det.limit_side_len": 96})
    for lines, width in (["Invoice 2041", "Thank you"], 256), (["Total: 19.50 EUR"], 320):
        result = engine(np.array(picture(lines, width)))
        assert list(result.txts) == lines
        show(result.boxes.tolist(), result.scores)
"""
DDDDOCR = """
    from ddddocr import DdddOcr
    reader = DdddOcr(show_ad=False)
    show([reader.classification(picture([text], 128)) for text in ("a7k3", "x29bq")])
"""
FASTEMBED = """
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name)
    for count in 1, 2, 3:
        show(count, list(model.embed(["which layer got slower " * count] * count)))
"""
PIPER = """
    audio = speech("Which layer got slower?")
    show(len(audio), audio)
"""
WHISPER_VAD = """
    from faster_whisper.vad import get_speech_timestamps
    audio, pause = speech("Which layer got slower?"), np.zeros(48000)
    audio = np.interp(np.arange(0, len(audio), 22050 / 16000), np.arange(len(audio)), audio)
    found = get_speech_timestamps(np.concatenate([pause, audio, pause, audio], dtype="f"))
    assert len(found) == 2
    show(found)
"""
APPLICATIONS = {
    "magika": (MAGIKA, [2]),
    "rapidocr": (RAPIDOCR, [2, 2, 2]),
    "ddddocr": (DDDDOCR, [2]),
    "fastembed": (FASTEMBED, [3]),
    "piper": (PIPER, [1]),
    "faster_whisper piper": (WHISPER_VAD, [1, 1]),
}
"""By the modules that it needs, a program and the calls of each of its models."""
LIGHT = "magika", "rapidocr"


@pytest.mark.parametrize("modules", APPLICATIONS)
def test_an_application_gives_its_own_results_on_either_runtime(tmp_path, modules):
    if modules in LIGHT:
        installed(modules, modules)
    elif not all(map(importlib.util.find_spec, modules.split())):
        pytest.skip(f"needs {modules}, whose models or libraries are large")
    program, calls = APPLICATIONS[modules]
    (other := tmp_path / "moved").mkdir()
    tapped = record(tmp_path, OPENING, program)
    moved = record(other, OPENING, program, options=["--runtime", "layertap"])
    assert tapped.done.stdout == without_layertap(tmp_path)
    outputs = [map(json.loads, each.done.stdout.splitlines()) for each in (moved, tapped)]
    for ours, theirs in zip(*outputs, strict=True):
        assert ours[0] == theirs[0]
        np.testing.assert_allclose(ours[1], theirs[1], atol=1e-3)
    assert moved.networks.keys() == tapped.networks.keys()
    for recorded, backend in (tapped, "CPU"), (moved, "CpuAcc"):
        assert [network.inferences for network in recorded.networks.values()] == calls
        assert all(
            backend in {x.backend for x in each.layers} for each in recorded.networks.values()
        )


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["each loads", "preloaded"])
def test_gunicorn_s_four_workers_count_every_request(tmp_path, options):
    installed("gunicorn", "gunicorn")
    model = parsed("g (float[1,8] x) => (float[1,4] y) { y = MatMul (x, w) }", w=floats(8, 4))
    (tmp_path / "dense.onnx").write_bytes(model.SerializeToString())
    program = """
        import os, pathlib, time, numpy as np, onnxruntime as ort
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = 1
        session = ort.InferenceSession("dense.onnx", settings)
        def app(environ, respond):
            pathlib.Path(f"{os.getpid()}.worker").touch()
            while len(list(pathlib.Path().glob("*.worker"))) < 4:  # so that each has a request
                time.sleep(0.01)
            session.run(None, {"x": np.ones((1, 8), "f")})
            respond("200 OK", [])
            return []
    """
    write_program(tmp_path, program)
    listener = socket.create_server(("127.0.0.1", 0))
    server = "gunicorn", "-w4", "-t120", f"--bind=fd://{listener.fileno()}", *options, "app:app"
    command = "layertap", "record", "--output", "captures", "--", sys.executable, "-m", *server

    def request(_):
        connection = HTTPConnection(*listener.getsockname(), timeout=120)
        connection.request("GET", "/")
        return connection.getresponse().status

    with listener, subprocess.Popen(
        [sys.executable, "-m", *command], cwd=tmp_path, pass_fds=[listener.fileno()],
        env=os.environ | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)},
    ) as launcher:  # fmt: skip
        try:
            with ThreadPoolExecutor(4) as clients:
                assert list(clients.map(request, range(100))) == [200] * 100
        finally:
            launcher.send_signal(signal.SIGTERM)
    assert launcher.returncode == 0
    recorded = Recording(None, tmp_path / "captures")
    assert recorded.networks["dense"].layers[0].count == 100
    assert len({batch.process.pid for batch in recorded.batches if batch.inferences}) == 4
