"""The PyTorch tap on transformers and on a slowed module, on the CPU and on any CUDA device."""

import json
import shutil

import pytest

from layertap.pipe.model import facts
from tests.support.outside import layertap
from tests.support.taps import installed, record, without_layertap

needs_cuda = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a CUDA device")
DEVICES = "cpu", pytest.param("cuda", marks=needs_cuda)

TRANSFORMERS = """
    import tokenizers, torch, transformers
    torch.manual_seed(0)
    words = {word: at for at, word in enumerate("? a layer got slower since when why".split())}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter)
    sizes = dict(
        vocab_size=len(words), hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=2,
    )
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)).eval()
    task = "text-classification"
    classify = transformers.pipeline(task, bert, tokenizer=tokenizer, device=DEVICE)
    for count in range(1, 11):
        print(classify("a layer " * count))

    config = transformers.LlamaConfig(**sizes, eos_token_id=None)
    llama = transformers.LlamaForCausalLM(config).to(DEVICE).eval()
    for prompt in "a layer got slower", "since when":
        tokens = torch.tensor([tokenizer.encode(prompt)], device=DEVICE)
        print(llama.generate(tokens, max_new_tokens=6, do_sample=True, pad_token_id=0).tolist())
"""
PRODUCTS = """
    import time, torch
    from torch import nn
    torch.set_grad_enabled(False)
    class Product(nn.Module):
        repeats = 1
        def forward(self, x):
            for _ in range(self.repeats):
                y = x @ x
            return y
    model = nn.Sequential(*(Product() for _ in range(8)))
    x = torch.eye(2048 if DEVICE == "cuda" else 96, device=DEVICE)
    x @ x
"""


@pytest.fixture(scope="module", autouse=True)
def pytorch():
    installed("torch", "torch==2.13.0")


@pytest.mark.parametrize("device", DEVICES)
def test_a_pipeline_and_generate_run_unmodified(tmp_path, device):
    installed("transformers", "transformers")
    recorded = record(tmp_path, f"DEVICE = {device!r}", TRANSFORMERS)
    assert recorded.done.stdout == without_layertap(tmp_path)
    counts = {name: network.inferences for name, network in recorded.networks.items()}
    assert counts == {"BertForSequenceClassification": 10, "LlamaForCausalLM": 12}
    prefill = recorded.fact("LlamaForCausalLM", facts.PREFILL_TOKENS)
    assert prefill == [4, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0]
    assert recorded.fact("LlamaForCausalLM", facts.DECODE_TOKENS) == [not n for n in prefill]
    query = recorded.layers("BertForSequenceClassification")[
        "bert.encoder.layer.1.attention.self.query"
    ]
    assert (query.backend, query.flops) == (device.upper(), 2 * 32 * 32 * 11)
    report = layertap("report", recorded.folder).stdout
    assert "Prefill: 2 inferences" in report and "Decode: 10 inferences" in report


@pytest.mark.parametrize("device", DEVICES)
def test_explain_names_a_module_that_became_slower(tmp_path, device):
    program = """
        for index in range(600):
            model[5].repeats = 1 if index < 300 else 24
            model(x)[0, 0].item()
    """
    recorded = record(tmp_path, f"DEVICE = {device!r}", PRODUCTS, program)
    findings = json.loads(layertap("explain", "--json", recorded.folder).stdout)["findings"]
    assert ("layer_slower", "5") in [(each["cause"], each["layer"]) for each in findings]


@needs_cuda
def test_cuda_is_timed_by_events_and_graphs_and_forks_are_unharmed(tmp_path):
    program = """
        model[5].repeats = 8
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(40):
            model(x)
        enqueued = time.perf_counter() - start
        torch.cuda.synchronize()
        print(enqueued, time.perf_counter() - start)

        class Captured(nn.Sequential): ...
        captured, graph = Captured(Product(), nn.ReLU()), torch.cuda.CUDAGraph()
        captured(x)
        with torch.cuda.graph(graph):
            y = captured(x)
            time.sleep(1.5)  # the pump asks after the first call's events meanwhile
        graph.replay()
        assert torch.equal(y, x)
        for batch in torch.utils.data.DataLoader(range(2), num_workers=1):
            captured(x)
    """
    recorded = record(tmp_path, 'DEVICE = "cuda"', PRODUCTS, program)
    enqueued_s, finished_s = map(float, recorded.done.stdout.split())
    network, layers = recorded.networks["Sequential"], recorded.layers("Sequential")
    assert network.total_ns == pytest.approx(finished_s * 1e9, rel=0.15)
    assert enqueued_s < 0.7 * finished_s
    assert layers["5"].p50_ns == pytest.approx(8 * layers["4"].p50_ns, rel=0.15)
    assert recorded.networks["Captured"].inferences == 3  # all but the call that was captured


def test_a_device_that_lags_is_timed_by_its_own_clock(tmp_path):
    """CUDA's events are simulated here, so that a machine without a GPU tests the arithmetic."""
    program = """
        import time, torch
        from torch import nn
        from layertap.taps.pytorch import cuda, models

        class Device:
            ready_ms = 0
            def enqueue(work_ms):
                Device.ready_ms += work_ms
                return Device.ready_ms
        class Event:
            def __init__(self, enable_timing): ...
            def record(self, stream):
                self.at_ms, self.polls = Device.enqueue(0), iter([False])
            def query(self):
                return next(self.polls, True)
            def elapsed_time(self, other):
                return other.at_ms - self.at_ms
        torch.cuda.Event, torch.cuda.is_current_stream_capturing = Event, lambda: False
        torch.cuda.current_stream = torch.cuda.get_device_name = cuda._prepare_thread = str
        device = cuda.CudaDevice(0)
        models.TappedModule._device_of = lambda *_: device

        class Kernel(nn.Module):
            def __init__(self, work_ms):
                super().__init__()
                self.work_ms = work_ms
            def forward(self, x):
                Device.enqueue(self.work_ms)
                return x
        model = nn.Sequential(Kernel(1000), Kernel(3000))
        for _ in range(20):
            model(torch.ones(1))
    """
    recorded = record(tmp_path, program)
    assert recorded.networks["Sequential"].total_ns == 20 * 4e9
    totals_ns = {name: layer.total_ns for name, layer in recorded.layers("Sequential").items()}
    assert totals_ns == {"Sequential": 0, "0": 20 * 1e9, "1": 20 * 3e9}
    assert max(runs.wait_ns.max() for runs in recorded.runs("Sequential")) > 60e9
