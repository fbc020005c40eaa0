"""`--by`, `--top`, `--sort` and `--find`, and a generator's phases, in table, JSON and CSV."""

import csv
import io

import numpy as np
import pytest

from layertap.analysis.groups import folded_paths
from layertap.errors import ExecutionError
from layertap.pipe import ProfilingOptions
from layertap.runtime import Graph, InferenceSession
from tests.cli.test_investigating import answer, command
from tests.support import batches
from tests.support.incidents import recorded
from tests.support.whole_calls import at_lengths, generation, token_ns, transformer


@pytest.fixture
def capture(tmp_path):
    """Ten calls of a model of 122 layers, at 276 µs each."""
    runs = at_lengths(transformer(30), [1] * 10, token_ns(30))
    return recorded(tmp_path / "run.ltap", [batches.batch(runs)])


def table(*arguments):
    """The name, with its indent, and the share of each line."""
    lines = command("report", *arguments).splitlines()
    rows = (line for line in lines if line.endswith("%") and not line.startswith("(other)"))
    return [(line[:2] + line[2:].split("  ")[0].rstrip(), line.split()[-1]) for line in rows]


def names(*arguments):
    return [name.split()[0] for name, _ in table(*arguments)]


@pytest.mark.parametrize(
    ("by", "first"),
    [
        ("op", ("MatMul", 215)),
        ("backend", ("CpuAcc", 276)),
        ("module", ("model.layers.*.mlp.up", 120)),
    ],
)
def test_groups_add_up_to_the_layers_and_json_stays_complete(capture, by, first):
    (network,) = answer("report", capture, "--by", by, "--top", 1)["networks"]
    groups = [(group["name"], group["total_ns"] / 10_000) for group in network["groups"]]
    assert groups[0] == first
    assert sum(us for _, us in groups) == 276
    assert len(network["layers"]) == 122


def test_modules_form_a_tree_with_subtotals(capture):
    lines = command("report", capture, "--by", "module").splitlines()[3:10]
    assert [(len(x) - len(x.lstrip()), x.split()[0], x.split()[-1]) for x in lines] == [
        (0, "model", "98.2%"),
        (2, "model.layers.*", "97.8%"),
        (4, "model.layers.*.mlp", "76.1%"),
        (6, "model.layers.*.mlp.up", "43.5%"),
        (6, "model.layers.*.mlp.down", "32.6%"),
        (4, "model.layers.*.attn", "21.7%"),
        (2, "model.embed", "0.4%"),
    ]
    assert "(1 more module)" in command("report", capture, "--by", "module", "--top", 3)


def test_only_siblings_that_are_alike_fold():
    ops = {"stem.0": "Conv", "stem.1": "Relu", "b.0.c.0": "Conv", "b.1.c.0": "Conv", "b.2.d": "Add"}
    paths = folded_paths({"module": module, "op": op} for module, op in ops.items())
    assert list(map(".".join, paths.values())) == ["stem.0", "stem.1", *["b.*.c.0"] * 2, "b.2.d"]


def test_a_long_table_shows_its_costliest_rows_and_a_total_for_the_rest(capture):
    assert names(capture)[:3] == ["head", "up0", "up1"]
    assert table(capture)[30:] == [
        ("(62 more layers)", "56.2%"),
        ("(30 views, each at almost no cost)", "0.0%"),
    ]
    assert names(capture, "--top", 0) == [row.layer.name for row in transformer(30).workloads]
    assert names(capture, "--top", 3, "--sort", "order") == ["up0", "up1", "head", "(89", "(30"]
    assert names(capture, "--find", "DOWN", "--sort", "name")[9:11] == ["down9", "down10"]
    command("report", capture, "--sort", "colour", status=2)


def test_prefill_and_decode_are_told_apart(tmp_path):
    capture = recorded(tmp_path / "run.ltap", [batches.batch(generation())])
    text = command("report", capture, "--by", "op")
    assert "Prefill: 2 inferences" in text and "18 tokens at 29,850.7 a second" in text
    phases = answer("report", capture, "--by", "op")["networks"][0]["phases"]
    assert [phase["groups"][0]["total_ns"] for phase in phases.values()] == [
        40 * 26_000,
        18 * 26_000,
    ]
    rows = csv.DictReader(io.StringIO(command("report", capture, "--csv", "-")))
    split = {row["layer"]: (row["prefill_total_ns"], row["decode_total_ns"]) for row in rows}
    assert (split["head"], split["(inputs)"]) == (("200000", "90000"), ("1000", "9000"))


@pytest.mark.parametrize("backend", ["CpuAcc", "CpuRef"])
def test_a_real_capture_says_what_became_of_each_node_and_why_a_call_failed(tmp_path, backend):
    graph, capture = Graph("model"), tmp_path / "run.ltap"
    x, ids = graph.add_input("x", ("n", 8)), graph.add_input("ids", (1,), np.int64)
    weight = graph.add_layer("Neg", np.eye(8, dtype=np.float32), name="node_negate")
    y = graph.add_layer(
        "MatMul", graph.add_layer("Identity", x, name="node_same"), weight, name="dense"
    )
    y = graph.add_layer("Relu", y, name="node_relu")
    y = graph.add_layer("Reshape", y, graph.add_layer("Shape", x, name="node_size"), name="view")
    graph.add_output(graph.add_layer("Gather", y, ids, name="pick"))
    options = ProfilingOptions(record=capture)
    with InferenceSession(graph, backends=[backend], profiling=options) as session:
        session.run(None, {"x": np.ones((2, 8)), "ids": np.array([1])})
        with pytest.raises(ExecutionError) as raised:
            session.run(None, {"x": np.ones((2, 8)), "ids": np.array([9])})
    text = command("report", capture, "--find", "node_")
    for sentence in (
        "negate: folded into a",
        "same: removed",
        "relu: fused into dense",
        "size: worked out",
    ):
        assert f"node_{sentence}" in text
    assert f"1 failed with ExecutionError in pick: {raised.value}" in text
