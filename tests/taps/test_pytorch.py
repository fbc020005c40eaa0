"""The PyTorch tap, on the real PyTorch, in programs that know nothing of layertap."""

import pytest

from layertap.pipe.model import facts
from tests.support.taps import installed, record, without_layertap

OPENING = """
    import copy, hashlib, pickle, threading, time, warnings
    import torch, torch.utils.checkpoint
    from torch import nn
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    def show(tensor):
        print(hashlib.sha1(bytes(tensor.detach().flatten().view(torch.uint8).tolist())).hexdigest())

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense, self.act = nn.Linear(8, 8), nn.Tanh()
        def forward(self, x):
            return self.act(self.dense(self.act(x)))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(8, 4)
        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    def named(name):
        globals()[name] = type(name, (Net,), {})
        return globals()[name]()
    x = torch.rand(2, 3, 8)
"""
PROGRAM = """
    net = Net()
    for index in range(30):
        show(net(torch.rand(1, 3 + index % 10, 8)))
    for wrong in (torch.rand(1, 3, 7),), ():
        try:
            net(*wrong)
        except Exception as error:
            print(type(error), error, error.__context__)
    print(sorted(vars(net)), len(pickle.dumps(net)))

    class Sleepy(nn.Module):
        def forward(self, features, *, scale=1):
            time.sleep(0.02)
            return nn.Softmax(-1)(features["x"]) * scale
    show(Sleepy()({"x": x}, scale=2))
    for _ in range(20):
        nn.Sigmoid()(x)
    show(named("Direct").forward(x))

    grown = torch.rand(2, 3, 8)
    named("Resized")(grown)
    print(grown.resize_(40, 3, 8).shape)

    original = named("Copied")
    for each in original, copy.deepcopy(original):
        show(each(x))

    shared = named("Threads")
    work = lambda: [shared(x) for _ in range(50)]
    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]

    class Cache:
        length = 0
        def get_seq_length(self):
            return self.length
    class Generator(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(10, 8)
        def forward(self, input_ids, **_):
            cache.length += input_ids.shape[1]
            return self.embed(input_ids)
    generator = Generator()
    for keyword in "past_key_values", "cache", "unheard_of":
        cache = Cache()
        for length in 5, 1, 1, 1:
            tokens = torch.ones(2, length, dtype=torch.long)
            generator(input_ids=tokens, use_cache=True, **{keyword: cache})

    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    show(encoder(x))

    with torch.enable_grad():
        trained = named("Trained")
        part = torch.utils.checkpoint.checkpoint
        trained.forward = lambda x: part(trained.head, x, use_reentrant=False)
        trained(x).sum().backward()
        show(trained.head.weight.grad)

    hooked, every, seen = named("Hooked"), nn.modules.module, []
    def note(module, *_):
        seen.append(type(module).__name__)
    def call_impl(x):
        note(hooked.head)
        return nn.Linear.forward(hooked.head, x)
    kinds = "forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"
    places = (hooked, "register_"), (hooked.head, "register_"), (every, "register_module_")
    with torch.enable_grad():
        for owner, prefix in places:
            for kind in kinds:
                with getattr(owner, prefix + kind)(note):
                    for _ in range(10):
                        hooked(x.clone().requires_grad_()).sum().backward()
                print(kind, len(seen))
    hooked.head._call_impl = call_impl
    hooked.blocks[0].__class__ = type("Own", (Block,), {"_call_impl": lambda _, x: 2 * x})
    for _ in range(10):
        show(hooked(x))
    print(seen)

    quick = named("Quick")
    for index in range(2000):
        try:
            quick(x.double() if index % 100 == 99 else x[: 1 + index // 50 % 2])
        except RuntimeError:
            pass

    graphs = []
    def backend(graph, _):
        graphs.append([node.name for node in graph.graph.nodes])
        return graph.forward
    compiled = torch.compile(named("Compiled"), backend=backend, fullgraph=True)
    in_place = named("InPlace")
    in_place.head.register_forward_hook(lambda *_: None)
    in_place.compile(backend=backend)
    partly = named("Partly")
    partly.blocks[0] = torch.compile(partly.blocks[0], backend=backend)
    inside = named("Inside")
    @torch.compile(backend=backend)
    def broken(x):
        torch._dynamo.graph_break()
        return inside(x)
    for _ in range(6):
        show(compiled(x)), show(in_place(x)), show(partly(x)), show(broken(x))
    print(graphs)

    exported = named("Exported")
    for strict in False, True:
        print(torch.export.export(exported, (x,), strict=strict).graph)
    print(torch.fx.symbolic_trace(exported).code)
    traced = torch.jit.trace(exported, x, check_trace=False)
    print(traced.code)
    show(traced(x))
"""


@pytest.fixture(scope="module", autouse=True)
def pytorch():
    installed("torch", "torch==2.13.0")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return record(tmp_path_factory.mktemp("pytorch"), OPENING, PROGRAM)


def test_results_exceptions_copies_and_graphs_are_as_without_the_tap(recorded):
    assert recorded.done.stdout == without_layertap(recorded.folder.parent)


def test_every_call_of_a_model_is_counted_and_nothing_else(recorded):
    counts = {name: (x.inferences, x.failures) for name, x in recorded.networks.items()}
    once = "Resized Sleepy Copied Copied#2 TransformerEncoderLayer Trained Exported"
    once += " Direct.blocks.0 Direct.blocks.1 Direct.head"
    assert counts == {
        **dict.fromkeys(once.split(), (1, 0)),
        **dict.fromkeys(("Compiled", "InPlace", "Partly"), (6, 0)),
        "Net": (32, 2),
        "Hooked": (130, 0),
        "Quick": (2000, 20),
        "Sigmoid": (20, 0),
        "Threads": (200, 0),
        "Generator": (12, 0),
    }


def test_short_calls_have_their_own_sizes_and_follow_each_other(recorded):
    assert recorded.batch_sizes("Quick") == [
        2 if index % 100 == 99 else 1 + index // 50 % 2 for index in range(2000)
    ]
    assert recorded.are_in_turn("Quick")


def test_modules_nest_and_repeat_with_their_own_time(recorded):
    layers = recorded.layers("Net")
    assert [(x.name, x.parent, x.op, x.count) for x in layers.values()][:4] == [
        ("Net", None, "Net", 30),
        ("blocks.0", "Net", "Block", 30),
        ("blocks.0.act", "blocks.0", "Tanh", 60),
        ("blocks.0.dense", "blocks.0", "Linear", 30),
    ]
    assert sum(layer.total_ns for layer in layers.values()) <= recorded.networks["Net"].total_ns
    sleepy, softmax = recorded.networks["Sleepy"].layers
    assert sleepy.total_ns >= 20e6
    assert (softmax.name, softmax.parent) == ("Sleepy/Softmax", "Sleepy")
    assert recorded.runs("Sleepy")[0].plan.input_shapes == (("features.x", (2, 3, 8)),)


def test_rows_have_device_module_and_flops(recorded):
    head, tokens = recorded.layers("Net")["head"], sum(3 + index % 10 for index in range(30))
    assert (head.backend, head.module, head.flops) == ("CPU", "head", 2 * 8 * 4 * tokens // 30)
    assert head.bytes == 4 * (8 + 4) * tokens // 30 + 4 * 8 * 4
    assert 0 < head.measured < head.count


def test_a_generator_s_prefill_and_decode_are_told_apart(recorded):
    assert recorded.fact("Generator", facts.PREFILL_TOKENS) == [10, 0, 0, 0] * 3
    assert recorded.fact("Generator", facts.DECODE_TOKENS) == [0, 2, 2, 2] * 3


def test_what_is_compiled_or_fused_is_one_row(recorded):
    def ops(name):
        return [layer.op for layer in recorded.networks[name].layers]

    assert ops("Compiled") == ["Compiled (compiled)"]
    assert ops("InPlace") == ["InPlace (compiled)"]
    assert ops("Partly")[:3] == ["Partly", "Block (compiled)", "Block"]
    assert ops("Exported") == ["Exported (TorchScript)"]
    assert ops("TransformerEncoderLayer") == ["TransformerEncoderLayer"]  # its fast path


def test_an_unknown_version_is_timed_whole_until_it_compiles(tmp_path):
    program = """
        net = Net()
        for _ in range(5):
            net(x)
        print(torch.equal(torch.compile(net, backend="eager", fullgraph=True)(x), net(x)))
    """
    newer = """
        import os, torch, layertap.taps
        torch.__version__, os.environ["LAYERTAP_TAPS"] = "3.0.0", "pytorch"
        layertap.taps.install()
    """
    recorded = record(tmp_path, newer, OPENING, program, LAYERTAP_TAPS="off")
    assert recorded.done.stdout == "True\n"
    assert (recorded.networks["Net"].inferences, recorded.networks["Net"].layers) == (5, ())
    assert "3.0.0 is newer" in recorded.settings("Net")["layers_not_timed"]
    assert "removed at the first torch.compile" in recorded.done.stderr
