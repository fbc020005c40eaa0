"""The tuner and its file."""

import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layertap.errors import BackendError, ConfigurationError
from layertap.runtime.backends.gpu_acc.options import TuningLevel
from layertap.runtime.backends.gpu_acc.product import Product
from layertap.runtime.backends.gpu_acc.tiles import Config, Problem, Tile
from layertap.runtime.backends.gpu_acc.tuning.candidates import candidates
from layertap.runtime.backends.gpu_acc.tuning.evaluator import CandidateEvaluator
from layertap.runtime.backends.gpu_acc.tuning.heuristics import Heuristics
from layertap.runtime.backends.gpu_acc.tuning.tuning_file import (
    TuningFile,
    TuningIdentity,
    TuningResult,
    read_tuning,
)
from tests.support.networks import assert_close
from tests.support.opencl import dense_net, gpu_session, need_device

HERE = Path(__file__).parent
IDENTITY = TuningIdentity("card", "driver 1", "abc")
PROBLEM = Problem(64, 64, 64, 1, 1, 1, 0, 0)
RESULT = TuningResult(TuningLevel.NORMAL, {Config(Tile(32, 32, 32, 4, 4)): 900})


def tuned(path, level="rapid"):
    """Load and check a network. Gives the configurations that were timed, and the one that ran."""
    net = dense_net(40, 520, 36)
    with (
        mock.patch.object(
            CandidateEvaluator, "time_ns", autospec=True, side_effect=CandidateEvaluator.time_ns
        ) as time_ns,
        mock.patch.object(Product, "launches", autospec=True, side_effect=Product.launches) as ran,
        gpu_session(net, tuning_level=level, tuning_file=path) as session,
    ):
        assert_close(session.run(None, net.feed), net.expected())
    return {call.args[1] for call in time_ns.call_args_list}, ran.call_args.args[1]


def test_the_fastest_is_kept_and_used_again_without_tuning(tmp_path):
    path = tmp_path / "réglages du GPU.json"
    timed, chosen = tuned(path)
    identity, results = read_tuning(path)
    (result,) = results.values()
    assert identity == TuningIdentity.of(need_device())
    assert len(timed) > 2 and result.times_ns.keys() == timed and result.best == chosen
    assert tuned(path) == (set(), chosen)
    slowest = max(timed, key=result.times_ns.get)
    TuningFile(path, identity).save({next(iter(results)): TuningResult(result.level, {slowest: 1})})
    assert tuned(path, "none") == (set(), slowest)


def test_each_level_tries_more():
    device, problem = need_device(), Problem(8, 16, 4096, 1, 1, 1, 0, 0)
    rapid, normal, exhaustive = (set(candidates(problem, device, x)) for x in list(TuningLevel)[1:])
    assert rapid < normal < exhaustive


def spoiling(is_spoilt):
    """Candidates that skip their last work-group are the fastest, and wrong."""
    launches = Product.launches

    def spoilt(product, config, device):
        *first, last = launches(product, config, device)
        items = last.items - (last.group or 128) * is_spoilt(config)
        return [*first, dataclasses.replace(last, items=items)] if items > 0 else first

    return mock.patch.object(Product, "launches", spoilt)


def test_a_wrong_candidate_is_never_timed(tmp_path, caplog):
    with spoiling(lambda config: config.splits > 1):
        timed, _ = tuned(tmp_path / "t.json")
    assert {config.splits for config in timed} == {1}
    assert "gave a wrong result" in caplog.text
    with spoiling(lambda _: True), pytest.raises(BackendError, match="no kernel gave the right"):
        tuned(tmp_path / "u.json")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: text.replace("card", "other"), "stale: made for the device 'other'"),
        (lambda text: text.replace("driver 1", "driver 0"), "the driver 'driver 0'"),
        (lambda text: text.replace("abc", "old"), "the kernels 'old'"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2"),
        (lambda text: text.replace("32x32x32", "33x32x32"), "not a kernel configuration"),
        (lambda text: text.replace("900", "-1"), "wrong value"),
        (lambda text: text[:100], "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: "<html>Not found</html>", "not valid JSON"),
        (lambda text: '{"name": "x"}', "not a layertap tuning file"),
    ],
)
def test_a_stale_or_damaged_file_is_set_aside_and_nothing_is_lost(tmp_path, caplog, change, reason):
    file = TuningFile(tmp_path / "t.json", IDENTITY)
    file.save({PROBLEM: RESULT})
    file.path.write_text(text := change(file.path.read_text()))
    assert file.load() == {} and reason in caplog.text
    file.save({PROBLEM: RESULT})
    assert file.load() == {PROBLEM: RESULT}
    assert (tmp_path / "t.json.set-aside-1").read_text() == text


def test_a_full_disk_leaves_the_old_file_whole_and_the_network_running(tmp_path, caplog):
    file = TuningFile(tmp_path / "t.json", TuningIdentity.of(need_device()))
    file.save({PROBLEM: RESULT})
    with mock.patch.object(os, "fsync", side_effect=OSError(28, "No space left on device")):
        tuned(file.path)
    assert "not saved" in caplog.text and "No space left" in caplog.text
    assert file.load() == {PROBLEM: RESULT} and list(tmp_path.iterdir()) == [file.path]


def test_writers_at_the_same_time_lose_nothing(tmp_path):
    file, problems = (
        TuningFile(tmp_path / "t", IDENTITY),
        [PROBLEM._replace(m=m) for m in range(1, 17)],
    )
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda problem: file.save({problem: RESULT}), problems))
    assert file.load().keys() == set(problems)


@pytest.mark.parametrize("option", ["tuning_file", "heuristics_file"])
@pytest.mark.parametrize(
    ("text", "what"),
    [
        ("gemm_mm_f32_64_64_G71_MP8;4;2;1\n", "a tuning file of Arm NN's"),
        ("lws wbsm\r\nactivation_layer_f32_56_G76_MP10;8;1;1;0\r\n", "a tuning file of Arm NN's"),
        ("<header>\ngemm-version, [1,2,1]\nip-type,gpu\n</header>\n", "an MLGO heuristics file"),
    ],
)
def test_arms_own_files_are_recognised_and_left_alone(tmp_path, option, text, what):
    path = tmp_path / "arm"
    path.write_text(text)
    with pytest.raises((BackendError, ConfigurationError), match=what):
        gpu_session(dense_net(), tuning_level="rapid", **{option: path})
    assert path.read_bytes() == text.encode()


def test_format_1_can_still_be_read():
    identity, results = read_tuning(HERE / "tuning-v1.json")
    assert identity.device == "NVIDIA H100 80GB HBM3"
    assert results[Problem(49, 512, 4608, 1, 9, 1, 0, 0)].best.splits == 16
    learned = Heuristics.load(HERE / "heuristics-v1.json")
    assert learned.choose(PROBLEM) == Config(Tile(16, 32, 64, 4, 4, slices=8, pipeline_depth=3))
    assert learned.choose(PROBLEM._replace(m=10**6, tensor=1)).tile.tensor


def mutations(value):
    """`value` with one part replaced by anything."""
    anything = st.sampled_from([None, True, -1, 0, 2**70, 1.5, "", "x", [], [[]], {}, {"if": "k"}])
    if not isinstance(value, dict | list):
        return anything

    def changed(key):
        if isinstance(value, dict):
            return mutations(value[key]).map(lambda new: value | {key: new})
        return mutations(value[key]).map(lambda new: [*value[:key], new, *value[key + 1 :]])

    keys = list(value) if isinstance(value, dict) else range(len(value))
    return st.one_of(*[st.sampled_from(keys).flatmap(changed)] * 4, anything)


@given(st.data())
def test_no_content_gives_more_than_a_clear_refusal(tmp_path, data):
    for name, read in (("tuning-v1.json", read_tuning), ("heuristics-v1.json", Heuristics.load)):
        (path := tmp_path / name).write_text(
            json.dumps(data.draw(mutations(json.loads((HERE / name).read_text()))))
        )
        try:
            read(path)
        except ValueError as error:
            assert len(str(error)) < 400


def test_the_first_releases_results_are_used_and_found_at_the_same_place(tmp_path):
    document = json.loads((HERE / "tuning-v1.json").read_text()) | {"kernels": "4014e7af3271c956"}
    (path := tmp_path / "t.json").write_text(json.dumps(document))
    card = dataclasses.replace(need_device(), name=document["device"], driver=document["driver"])
    identity = TuningIdentity.of(card)
    assert len(TuningFile(path, identity).load()) == len(document["results"])
    assert identity.default_path.name == "nvidia-h100-80gb-hbm3-1292db93.json"
