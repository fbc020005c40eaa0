"""Random tree ensembles against a plain walk, with every kind of test and awkward values."""

import operator

import numpy as np
import pytest

from layertap.errors import ModelError
from layertap.runtime import InferenceSession, load_model, optimize
from tests.support.networks import by_onnxruntime, one_node

TESTS = {"LEQ": "le", "LT": "lt", "GTE": "ge", "GT": "gt", "EQ": "eq", "NEQ": "ne"}
AWKWARD = [-np.inf, -1, -0.0, 0, 1e-45, 0.1, 1, np.nextafter(1, 2), 3e38, np.inf, np.nan]
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.0] * 3,
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}


def random_forest(rng, trees, targets, votes):
    """Rows of (tree, node, feature, value, mode, true, false, NaN goes true), and of votes."""
    nodes, ballots = [], []
    for tree in range(trees):
        branches = rng.integers(0, 12)
        for node in range(2 * branches + 1):
            mode = f"BRANCH_{rng.choice(list(TESTS))}" if node < branches else "LEAF"
            test = rng.integers(3), rng.choice(AWKWARD), mode
            nodes.append((tree * 2, node, *test, 2 * node + 1, 2 * node + 2, rng.integers(2)))
            for target in rng.permutation(targets)[: votes * (node >= branches)]:
                ballots.append((tree * 2, node, target, float(rng.integers(-9, 9))))
    return nodes, ballots


def walked(nodes, ballots, row, targets, combine):
    found, table = [[] for _ in range(targets)], {node[:2]: node[2:] for node in nodes}
    for tree in {node[0] for node in nodes}:
        at = 0
        while (node := table[tree, at])[2] != "LEAF":
            feature, value, mode, true, false, tracks = node
            holds = getattr(operator, TESTS[mode[7:]])(float(row[feature]), value)
            at = true if holds or (tracks and np.isnan(row[feature])) else false
        for *_, target, weight in (x for x in ballots if x[:2] == (tree, at)):
            found[target].append(weight)
    return [combine(weights) if weights else 0 for weights in found]


@pytest.mark.parametrize("backends", [None, ["CpuRef"]])
@pytest.mark.parametrize(
    ("dtype", "targets", "votes", "combine"),
    [("f", 1, 1, sum), ("d", 19, 19, sum), ("f", 5, 1, sum), ("f", 9, 2, sum), ("f", 3, 1, max)],
)
def test_every_test_on_awkward_values(backends, dtype, targets, votes, combine):
    rng = np.random.default_rng(targets)
    nodes, ballots = random_forest(rng, 21, targets, votes)
    names = "treeids nodeids featureids values modes truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in (*names.split(), "missing_value_tracks_true")]
    given = dict(zip(names, zip(*nodes, strict=True), strict=True))
    given["nodes_values_as_tensor"] = np.array(given.pop("nodes_values"))
    names = [f"target_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    given |= dict(zip(names, zip(*ballots, strict=True), strict=True))
    given |= {"n_targets": targets, "aggregate_function": combine.__name__.upper()}
    x = rng.choice(AWKWARD, (70, 3)).astype(dtype)
    model, feed = one_node("ai.onnx.ml.TreeEnsembleRegressor", [x], **given)
    with InferenceSession(model, backends=backends) as session:
        (y,) = session.run(None, feed)
    assert y.tolist() == [walked(nodes, ballots, row, targets, combine) for row in x]


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize("base", [None, [0.1], [0.1, 0.0]])
@pytest.mark.parametrize(("target", "low"), [(0, 0.3), (0, -0.7), (1, -0.7)])
def test_two_classes_with_one_score(target, low, base, transform):
    votes = {"class_treeids": [0, 0], "class_nodeids": [1, 2], "class_ids": [target] * 2}
    votes |= {"class_weights": [low, 0.6], "classlabels_int64s": [3, 7]}
    base = base if not target else None
    model, feed = one_node(
        "ai.onnx.ml.TreeEnsembleClassifier",
        [np.float32([[-1], [1]])],
        2,
        **(STUMP | votes | {"base_values": base, "post_transform": transform}),
    )
    with InferenceSession(model) as session:
        labels, scores = session.run(None, feed)
    assert labels.tolist() == [3, 7]
    np.testing.assert_allclose(scores, by_onnxruntime(model, feed)[1], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "leads back to itself"),
        ({"nodes_truenodeids": [5, 0, 0]}, "tree 0 has no node 5"),
        ({"nodes_featureids": [-1, 0, 0]}, "nodes_featureids has -1"),
        ({"nodes_featureids": [2, 0, 0]}, "read 3 features, and a row has 2"),
        ({"nodes_values": [0.0]}, "nodes_values has 1 values, and must have 3"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "nodes_modes must give"),
        ({"target_ids": [0, 1]}, "target has 1"),
        ({"post_transform": "SQUARE"}, "no post_transform 'SQUARE'"),
    ],
)
def test_unsound_trees_are_refused(change, message):
    votes = {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0]}
    given = STUMP | votes | {"target_weights": [1.0, 2.0], "n_targets": 1} | change
    model, _ = one_node("ai.onnx.ml.TreeEnsembleRegressor", [np.zeros((1, 2), "f")], **given)
    with pytest.raises(ModelError, match=message):
        InferenceSession(model)


def test_retrained_trees_have_another_weights_hash():
    def hash_of(*weights):
        votes = {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0]}
        given = STUMP | votes | {"target_weights": weights, "n_targets": 1}
        model, _ = one_node("ai.onnx.ml.TreeEnsembleRegressor", [np.zeros((1, 2), "f")], **given)
        return optimize(load_model(model)).weights_hash

    assert hash_of(1.0, 2.0) == hash_of(1.0, 2.0) != hash_of(1.0, 3.0)
