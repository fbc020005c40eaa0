"""Runs programs that know nothing of layertap under `layertap record`, and reads what they left."""

import importlib.util
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from layertap.pipe import read_capture
from layertap.pipe.model.structure import input_shapes_at
from layertap.pipe.statistics import Statistics

from .outside import layertap, missing

CLOCKS_DIFFER_NS = 500_000
"""How far NTP can move a quick call's clock from the others' in a second."""


@dataclass
class Recording:
    done: subprocess.CompletedProcess
    folder: Path

    @cached_property
    def batches(self):
        return list(read_capture(self.folder, symbolic_plans=True))

    @cached_property
    def networks(self):
        statistics = Statistics()
        for batch in self.batches:
            statistics.write(batch)
        assert statistics.dropped_inferences == 0
        return {network.name: network for network in statistics.networks()}

    def layers(self, name):
        return {layer.name: layer for layer in self.networks[name].layers}

    def runs(self, name):
        every = (runs for batch in self.batches for runs in batch.inferences)
        return [runs for runs in every if runs.plan.network.name == name]

    def in_order(self, name, values_of):
        """A value for each of a network's inferences, in their order."""
        runs = self.runs(name)
        order = np.argsort(np.concatenate([each.sequence for each in runs]))
        return np.concatenate([values_of(each) for each in runs])[order].tolist()

    def fact(self, name, fact):
        return self.in_order(name, lambda runs: runs.fact(fact))

    def batch_sizes(self, name):
        """The first size of each inference's first input."""

        def sizes_of(runs):
            return [input_shapes_at(runs.plan, runs.sizes(at))[0][1][0] for at in range(len(runs))]

        return self.in_order(name, sizes_of)

    def are_in_turn(self, name):
        """Whether each inference ends after it starts, and about before the next one starts."""
        starts, ends = np.array(self.in_order(name, lambda x: np.c_[x.start_ns, x.end_ns])).T
        return (starts < ends).all() and (ends[:-1] < starts[1:] + CLOCKS_DIFFER_NS).all()

    def settings(self, name):
        return dict(self.runs(name)[0].plan.network.settings)


def installed(module, package):
    if importlib.util.find_spec(module) is None:
        missing(f"needs {module}: pip install {package}")


def write_program(folder, *parts):
    path = folder / "app.py"
    path.write_text("\n".join(map(textwrap.dedent, parts)))
    return path


def record(folder, *parts, options=(), python=sys.executable, status=0, **variables):
    """Run a program of these parts in `folder`, with these environment variables."""
    command = "--output", "captures", *options, "--", python, write_program(folder, *parts)
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    done = layertap("record", *command, cwd=folder, env=environment)
    assert done.returncode == status, done.stdout + done.stderr
    return Recording(done, folder / "captures")


def without_layertap(folder):
    """The standard output of the program that `record` ran there, run on its own."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.check_output(
        [sys.executable, "app.py"], cwd=folder, env=environment, text=True
    )
