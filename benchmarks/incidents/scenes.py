"""The scenes of each part of the benchmark: which fault, runtime, model and shapes."""

import itertools
from dataclasses import dataclass


@dataclass(frozen=True)
class Scene:
    fault: str
    runtime: str
    model: str
    shapes: str
    seed: int
    seconds: float
    """About how long each of its two phases lasts."""

    @property
    def name(self) -> str:
        return f"{self.fault}-{self.runtime}-{self.model}-{self.shapes}-{self.seed}"


_RUNTIMES = {"L": "layertap", "O": "onnxruntime", "T": "torch", "S": "stages"}
_SHAPES = {"f": "fixed", "r": "random", "g": "growing"}

# Each word is a runtime, a model and its shapes, by the letters above.
_INCIDENTS = {
    "slower": "L.resnet18.f L.minilm.r L.decoder.g L.convnet.r T.convnet.f T.encoder.r T.decoder.g",
    "exponent": "O.mobilenetv2.f O.minilm.r O.encoder.r O.decoder.g",
    "creep": "L.mobilenetv2.f L.encoder.r",
    "stalls": "L.convnet.f L.encoder.r",
    "waits": "S.pipeline.f L.convnet.r T.encoder.f",
    "all_slower": "L.convnet.f L.encoder.r L.decoder.g T.encoder.r",
    "larger": "L.minilm.f L.convnet.f O.encoder.f O.mobilenetv2.f T.convnet.f",
    "heavier_mix": "L.minilm.r L.encoder.r O.convnet.r T.encoder.r",
    "replanning": "L.decoder.f L.convnet.f L.encoder.f",
    "neighbour": "L.resnet18.f L.decoder.g O.minilm.r O.decoder.g T.convnet.f S.pipeline.f",
    "crowd": "L.minilm.r O.mobilenetv2.f T.decoder.g",
    "affinity": "L.mobilenetv2.f L.minilm.r O.convnet.f T.convnet.f",
    "quota": "L.mobilenetv2.f L.decoder.g O.encoder.r O.convnet.f T.encoder.r",
    "gil": "L.minilm.r L.decoder.g O.mobilenetv2.f O.encoder.r S.pipeline.f",
    "gc": "L.mobilenetv2.f L.minilm.r L.decoder.g O.convnet.r O.decoder.g T.encoder.f",
    "queue": "L.convnet.f L.minilm.r L.decoder.g",
    "float64": "L.decoder.f L.decoder.r L.decoder.g",
    "lists": "L.mobilenetv2.f L.encoder.r",
    "nan": "O.solver.f O.solver.r T.solver.r",
    "forks": "L.convnet.f O.mobilenetv2.f O.convnet.r",
    "trims": "T.convnet.f T.convnet.r L.decoder.r",
    "one_thread": "L.resnet18.f L.minilm.r O.mobilenetv2.f T.convnet.f",
    "no_winograd": "L.resnet18.f L.convnet.r",
    "unoptimised": "O.mobilenetv2.f O.convnet.r",
    "deeper": "L.convnet.f L.encoder.r O.encoder.r O.decoder.g T.convnet.f",
    "retrained": "L.convnet.r L.decoder.g",
    "fallback": "L.resnet18.f L.mobilenetv2.f L.convnet.r",
    "slower+neighbour": "L.convnet.f L.encoder.r",
    "larger+gc": "L.minilm.f O.encoder.f",
}
_HEALTHY = (
    "L.mobilenetv2.f L.minilm.r L.decoder.g L.convnet.r L.encoder.g L.convnet.f O.mobilenetv2.f "
    "O.minilm.r O.decoder.g O.convnet.f T.convnet.f T.encoder.r T.decoder.g L.resnet18.f "
    "L.decoder.r L.encoder.r L.minilm.f O.encoder.r L.decoder.f S.pipeline.f"
)
_STEPS = (
    "L.mobilenetv2.f L.convnet.f L.minilm.r L.decoder.g L.convnet.r L.mobilenetv2.f L.encoder.r "
    "L.resnet18.f L.decoder.f L.minilm.f"
)

_BY_COUNTERS, _TAPPED_PHASE_S = ("affinity", "forks", "trims"), 2.0
"""A tap reads the kernel's counters once a second, so these faults need phases longer than that."""


def _scenes(fault, words, count, seed, seconds):
    for number, word in enumerate(itertools.islice(itertools.cycle(words.split()), count)):
        runtime, model, shapes = word.split(".")
        phase_s = _TAPPED_PHASE_S if runtime in "OT" and fault in _BY_COUNTERS else seconds
        yield Scene(fault, _RUNTIMES[runtime], model, _SHAPES[shapes], seed + number, phase_s)


def scenes(part: str, seed: int) -> list[Scene]:
    if part == "incidents":
        each = (_scenes(f, words, len(words.split()), seed, 0.5) for f, words in _INCIDENTS.items())
        return list(itertools.chain(*each))
    if part == "healthy":
        return list(_scenes("healthy", _HEALTHY, 100, seed, 0.3))
    return list(_scenes("step", _STEPS, 40, seed, 0.4))
