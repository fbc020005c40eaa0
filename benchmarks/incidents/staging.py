"""Stages the scenes of one runtime, each in a fresh fork: `python -m ...staging RUNTIME FOLDER`.

It reads a scene a line, as JSON, and answers each with an empty line. A scene leaves a folder with
its captures, and beside it a file of what was staged.
"""

import json
import os
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

from .faults import FAULTS, own_group
from .programs import PROGRAMS
from .scenes import Scene


def _live(scene, folder, life):
    """Run one process's life: both phases, or one of them if the fault is a restart."""
    fault = FAULTS[scene.fault]
    options = fault.restart if life else fault.load
    if fault.delays and scene.runtime == "layertap":
        options = options | {"backend": "delaying"}
    fault.before_load()
    capture, layer = folder / scene.name / f"{life}.ltap", None
    program = PROGRAMS[scene.runtime](scene, capture, folder / "models", **options)
    program.serve()
    if fault.restart is None:
        with contextmanager(fault.begin)(program) as layer:
            program.serve(fault.stretch)
    program.close()
    if options.get("backend") == "declining":
        from .backends import DECLINED

        layer = DECLINED[scene.model]
    path = folder / f"{scene.name}.json"
    phases = json.loads(path.read_text())["phases"] if life else []
    path.write_text(json.dumps({"layer": layer, "phases": phases + program.phases}))


def stage(scene: Scene, folder: Path) -> None:
    (folder / scene.name).mkdir()
    for life in range(1 if FAULTS[scene.fault].restart is None else 2):
        if not (child := os.fork()):
            try:
                _live(scene, folder, life)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        if own_group(child).exists():
            own_group(child).rmdir()
        if status:
            sys.exit(f"{scene.name} could not be staged")


if __name__ == "__main__":
    PROGRAMS[sys.argv[1]].warm()
    for line in sys.stdin:
        stage(Scene(**json.loads(line)), Path(sys.argv[2]))
        print(flush=True)
