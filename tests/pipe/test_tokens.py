"""A decoder's calls are told apart as prefill and decode, with no help from the application."""

import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from layertap.errors import ExecutionError
from layertap.exporters import Metrics
from layertap.pipe import ProfilingOptions
from layertap.runtime import InferenceSession
from tests.support.decoders import VOCABULARY, decoder, step_inputs
from tests.support.networks import parsed
from tests.support.outside import ROOT
from tests.support.prometheus import Samples


def test_prefill_and_decode_reach_the_statistics_and_the_metrics():
    metrics = Metrics()
    with InferenceSession(decoder(), profiling=ProfilingOptions(sinks=[metrics])) as session:
        for tokens, past, batch in (7, 0, 1), (1, 0, 1), (3, 7, 1), (1, 7, 1), (1, 8, 1), (1, 9, 2):
            session.run(None, step_inputs(tokens, past, batch))
        with pytest.raises(ExecutionError):
            feed = step_inputs(1, 10)
            session.run(None, feed | {"input_ids": feed["input_ids"] + VOCABULARY})
        phases = session.profiler.statistics().phases
    assert {name: x.inferences for name, x in phases.items()} == {"prefill": 3, "decode": 4}
    found = Samples.of(metrics)
    assert found.total("generation_tokens_total", phase="prefill") == 11
    assert found.total("generation_tokens_total", phase="decode") == 4
    values = {x.name: x.value for x in found if "gen_ai_request_model" in x.labels}
    assert values["gen_ai_server_time_to_first_token_seconds_count"] == 3
    assert values["gen_ai_server_time_per_output_token_seconds_count"] == 3
    assert values["gen_ai_server_time_to_first_token_seconds_sum"] == pytest.approx(
        phases["prefill"].total_ns / 1e9
    )


def test_an_encoder_is_no_generator():
    model = parsed("g (int64[batch,n] input_ids) => (int64[batch,n] y) { y = Neg (input_ids) }")
    with InferenceSession(model) as session:
        session.run(None, {"input_ids": [[1]]})
        assert not session.profiler.statistics().phases


def test_the_example_generates_text(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "model.onnx").write_bytes(decoder().SerializeToString())
    script = ROOT / "examples" / "generate_text.py"
    command = [sys.executable, script, "model.onnx", "tokenizer.json", "w1 w2 w3 "]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert len(done.stdout.splitlines()[0].split()) == 43
    assert "prefill: 1 calls" in done.stdout and "decode: 39 calls" in done.stdout
