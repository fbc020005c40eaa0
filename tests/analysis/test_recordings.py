"""explain on the noise of a real machine."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from layertap.analysis.explain import explain
from layertap.pipe import read_capture
from tests.support.incidents import blamed, history_of

CALM = ["calm-resnet18", "calm-mobilenetv2", "calm-minilm"]


def recording(name):
    path = Path(__file__).with_name("recordings") / f"{name}.ltap.gz"
    return history_of(read_capture(path)).snapshot().networks[0]


@pytest.mark.parametrize("name", CALM)
def test_no_part_of_a_calm_run_blames_a_layer_forwards_or_backwards(name):
    network = recording(name)
    count = len(network.samples)
    for part in np.s_[:], np.s_[: count // 2], np.s_[count // 4 : -count // 4], np.s_[count // 2 :]:
        forwards = network.samples[part]
        records = forwards.records[::-1].copy()
        records["time_ns"] = forwards.column("time_ns")
        for samples in forwards, replace(forwards, records=records):
            assert blamed(explain(replace(network, samples=samples))) == []


@pytest.mark.parametrize("name", CALM)
def test_any_of_its_heavier_layers_is_found_if_made_slower(name):
    network = recording(name)
    samples, half = network.samples, len(network.samples) // 2
    ((setup_id, times_ns),) = samples.matrices.items()
    rows = samples.setup.rows
    heavy = [
        i for i in np.argsort(-np.median(times_ns, axis=0)) if rows[i].flops > 12 * rows[i].bytes
    ]
    for column in heavy[:8]:
        slowed_ns = times_ns.copy()
        slowed_ns[samples.column("slot")[half:], column] *= 1.3
        slowed = replace(network, samples=replace(samples, matrices={setup_id: slowed_ns}))
        (finding,) = [finding for finding in explain(slowed) if finding.layer]
        assert finding.layer == rows[column].name
        assert finding.onset_inference == pytest.approx(half, abs=len(samples) / 48)


@pytest.mark.parametrize(
    "name", ["busy-resnet18", "busy-mobilenetv2-two-threads", "busy-classifier"]
)
def test_a_busy_neighbour_is_contention_and_nothing_else(name):
    assert [finding.cause for finding in explain(recording(name))] == ["cpu_contention"]
