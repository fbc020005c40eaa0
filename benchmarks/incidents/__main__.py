"""Stages incidents, healthy runs, 30% steps and pairs of models, and prints how often we are right.

python -m benchmarks.incidents [PART...] [--torch PYTHON] [--keep FOLDER]
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from ..timing import parse_parts
from . import gate
from .faults import CPU_GROUPS
from .outcomes import Outcome, findings_in
from .scenes import Scene, scenes

PARTS = ("incidents", "healthy", "steps", "gate")


class Stager:
    """Has scenes staged by a process for each runtime, unless the folder holds them already."""

    def __init__(self, folder: Path, torch: str | None, stack: ExitStack):
        self._folder, self._torch, self._stack, self._workers = folder, torch, stack, {}

    def why_not(self, scene: Scene) -> str | None:
        if scene.runtime == "torch" and not self._torch:
            return "PyTorch needs --torch"
        if scene.fault == "quota" and not os.access(CPU_GROUPS, os.W_OK):
            return f"a quota needs leave to write to {CPU_GROUPS}"
        return None

    def stage(self, scene: Scene) -> None:
        if not (self._folder / f"{scene.name}.json").exists():
            left_by_a_stopped_run = self._folder / scene.name
            shutil.rmtree(left_by_a_stopped_run, ignore_errors=True)
            worker = self._workers.get(scene.runtime) or self._start(scene.runtime)
            print(json.dumps(asdict(scene)), file=worker.stdin, flush=True)
            if not worker.stdout.readline():
                sys.exit(1)

    def _start(self, runtime):
        python = self._torch if runtime == "torch" else sys.executable
        root = Path(__file__).resolve().parents[2]
        self._workers[runtime] = self._stack.enter_context(
            subprocess.Popen(
                [python, "-m", f"{__package__}.staging", runtime, self._folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(root.parent)},
            )
        )
        return self._workers[runtime]


def outcomes_of(chosen: list[Scene], stager: Stager, folder: Path) -> list[Outcome]:
    """Stage the scenes one at a time, and only then explain them, so that nothing disturbs them."""
    for reason, skipped in Counter(filter(None, map(stager.why_not, chosen))).items():
        print(f"{skipped} scenes are left out: {reason}")
    possible = [scene for scene in chosen if not stager.why_not(scene)]
    for scene in possible:
        stager.stage(scene)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        found = pool.map(findings_in, [folder / scene.name for scene in possible])
        layers = (json.loads((folder / f"{x.name}.json").read_text())["layer"] for x in possible)
        return list(map(Outcome, possible, layers, found))


def figure(what: str, count: int, total: int, target: str) -> None:
    print(f"{what:52}{count:4} of {total:<4}{count / max(total, 1):7.1%}   target: {target}")


def count(what: str, outcomes: list[Outcome], test, target: str, wanted: bool) -> None:
    """Print how many outcomes pass a test, and those whose result is not the `wanted` one."""
    figure(what, sum(map(test, outcomes)), len(outcomes), target)
    for outcome in outcomes:
        if test(outcome) != wanted:
            print(outcome)


def report(part: str, outcomes: list[Outcome]) -> None:
    right, innocent = Outcome.is_right.fget, Outcome.blames_innocent.fget
    if part == "incidents":
        count("Incidents whose first finding is right", outcomes, right, "95% of 100", True)
        count("Incidents that blame an innocent layer", outcomes, innocent, "at most 2%", False)
        for key in "runtime", "shapes", "model":
            totals = Counter(getattr(x.scene, key) for x in outcomes)
            rights = Counter(getattr(x.scene, key) for x in outcomes if x.is_right)
            print("Right:", ", ".join(f"{x} {rights[x]} of {n}" for x, n in totals.items()))
    elif part == "healthy":
        count("Healthy runs that blame a layer", outcomes, innocent, "at most 2 of 100", False)
        unfounded = Outcome.lacks_evidence.fget
        count("Healthy runs with a finding that lacks evidence", outcomes, unfounded, "0", False)
        causes = Counter(f["kind"] or str(f["cause"]) for x in outcomes for f in x.findings)
        print("All their findings:", dict(causes) or "none")
    else:

        def is_found(outcome):
            return any(finding["layer"] == outcome.layer for finding in outcome.findings)

        count(
            "30% steps found, in layers with over 1% of the time", outcomes, is_found, "95%", True
        )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.incidents", description=__doc__)
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has PyTorch")
    parser.add_argument("--keep", type=Path, help="keep the captures here, and use those that are")
    parser.add_argument("--only", default="", metavar="TEXT", help="scenes with this in the name")
    parser.add_argument("--seed", type=int, default=0, help="chooses layers, sizes and onsets")
    options = parse_parts(parser, PARTS)
    with ExitStack() as stack:
        folder = (
            options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        stager = Stager(folder, options.torch, stack)
        for part in options.parts:
            start = time.monotonic()
            if part == "gate":
                for line in gate.figures(folder / "models"):
                    figure(*line)
            else:
                chosen = [x for x in scenes(part, options.seed) if options.only in x.name]
                report(part, outcomes_of(chosen, stager, folder))
            print(f"({time.monotonic() - start:.0f} s)\n", flush=True)


if __name__ == "__main__":
    main()
