"""Coverage-guided fuzzing with atheris.

    python -m tests.fuzz TARGET FOLDER -max_total_time=600

FOLDER keeps the corpus. An input that fails is saved beside it; give that file as FOLDER to run it.
"""

import logging
import os
import random
import sys
from pathlib import Path

import atheris

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if sys.argv[1] == "scanner":  # a cache would give the code that was compiled without the checks
    os.environ |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": f"{sys.argv[2]}-numba"}
# Kernels and their emitters stay as they are: numba and the kernel cache read their code.
with atheris.instrument_imports(
    include=["layertap"],
    exclude=["layertap.runtime.backends.cpu_acc", "layertap.pipe.wire.armnn.timeline.scanner"],
):
    import layertap.runtime.importers.onnx_model
    import layertap.runtime.importers.tflite  # noqa: F401
    from tests.fuzz.targets import TARGETS

target, corpus = TARGETS[sys.argv[1]], Path(sys.argv[2])


def mutate(data, most, seed):
    chance = random.Random(seed)
    return target.mutate(data, chance)[:most] if seed % 4 else atheris.Mutate(data, most)


if not corpus.exists():
    corpus.mkdir(parents=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
logging.disable()
options = [f"-artifact_prefix={corpus}-", "-rss_limit_mb=4096", "-timeout=120", *sys.argv[3:]]
atheris.Setup([sys.argv[0], str(corpus), *options], target.run, custom_mutator=mutate)
atheris.Fuzz()
