"""`layertap diff A B --fail-above 5%` on equal models, and on models with a tenth more blocks."""

import itertools
import json

from typer.testing import CliRunner

from layertap.cli.diff import GATE_FAILED
from layertap.cli.main import build_app

from .models import WIDTH, onnx_file

_SHAPES = {
    "convnet": ["1x3x48x48"],
    "encoder": [f"1x16x{WIDTH}"],
    "decoder": ["past_key_values.0.key=1x4x64x64"],
    "mobilenetv2": [],
    "minilm": ["input_ids=1x16"],
}


def _diff(model, files):
    """Return whether the gate tripped, and the slowdown that it measured."""
    shapes = [word for shape in _SHAPES[model] for word in ("--shape", shape)]
    options = "--fail-above", "5%", "--threads", "1", "--seconds", "4", "--json", *shapes
    arguments = ["diff", *map(str, files), *options]
    done = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
    assert done.exit_code in (0, GATE_FAILED), done.output
    return done.exit_code == GATE_FAILED, json.loads(done.stdout)["networks"][0]["paired"]["median"]


def _pairs(models, count, files):
    results = [_diff(x, files(x)) for x in itertools.islice(itertools.cycle(models), count)]
    tripped, measured = zip(*results, strict=True)
    return sum(tripped), count, f"(measured {min(measured):+.1%} to {max(measured):+.1%})"


def figures(folder):
    """Yield each figure's name, count, total and target."""
    *counts, spread = _pairs(_SHAPES, 50, lambda x: [onnx_file(x, folder)] * 2)
    yield "Equal pairs that trip the gate", *counts, f"at most 1 of 50 {spread}"
    stacks = "convnet", "encoder"
    *counts, spread = _pairs(stacks, 20, lambda x: [onnx_file(x, folder, n) for n in (10, 11)])
    yield "Slowdowns of 10% that trip it", *counts, f"19 of 20 {spread}"
