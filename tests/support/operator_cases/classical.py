"""The operators of `ai.onnx.ml`, and those on text. tests/runtime/classical has real exports."""

import numpy as np

from .data import ints

TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")


def cases(d):
    def ml(op, *inputs, **options):
        return d.case(f"ai.onnx.ml.{op}", *inputs, **options)

    yield from models(d, ml)
    yield from features(d, ml)
    yield from text(d)


def _numbers(d, *shape):
    return (d.reals(*shape, seed=3).ravel() / 4).tolist()


def _trees(d, role, targets):
    """Full trees of seven nodes."""
    trees, nodes = np.arange(d.tokens), np.arange(7)
    columns = {
        "nodes_treeids": trees.repeat(7),
        "nodes_nodeids": np.resize(nodes, 7 * d.tokens),
        "nodes_featureids": np.arange(7 * d.tokens) % d.side,
        "nodes_values": np.rint(d.reals(7 * d.tokens) * 2) / 2,
        "nodes_modes": np.resize(
            ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GT", *["LEAF"] * 4], 7 * d.tokens
        ),
        "nodes_truenodeids": np.resize([1, 3, 5, 0, 0, 0, 0], 7 * d.tokens),
        "nodes_falsenodeids": np.resize([2, 4, 6, 0, 0, 0, 0], 7 * d.tokens),
        f"{role}_treeids": trees.repeat(4),
        f"{role}_nodeids": np.resize(nodes[3:], 4 * d.tokens),
        f"{role}_ids": trees.repeat(4) % targets,
        f"{role}_weights": np.array(_numbers(d, 4 * d.tokens)),
    }
    return {name: values.tolist() for name, values in columns.items()}


def models(d, ml):
    def rows():
        return d.x(d.side) if d.form == "lists" else d.x(d.n * d.tokens, d.side)

    for transform in TRANSFORMS:
        how = {"post_transform": transform, "outputs": 2}
        trees = _trees(d, "class", 3) | {"base_values": [0.1, 0.2, 0.3]}
        yield ml("TreeEnsembleClassifier", rows(), classlabels_strings=[*"abc"], **trees, **how)
        for count, labels in [(3, [2, 4, 6]), (1, [0, 1])]:
            weights = {"coefficients": _numbers(d, count, d.side), "intercepts": [0.3] * count}
            yield ml("LinearClassifier", rows(), classlabels_ints=labels, **weights, **how)
    for aggregate in ("SUM", "AVERAGE", "MIN", "MAX"):
        trees = _trees(d, "target", 2) | {"base_values": [1.0, 2.0]}
        yield ml(
            "TreeEnsembleRegressor", rows(), n_targets=2, aggregate_function=aggregate, **trees
        )
    numbered = {
        "nodes_featureids": [0, 1, 2],
        "nodes_modes": np.uint8([0, 6, 3]),
        "nodes_splits": d.typed([0.5, 0, -0.5]),
        "membership_values": d.typed([0, 1, np.nan] if d.dtype.kind == "f" else []),
        "nodes_truenodeids": [1, 0, 2],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 3],
        "nodes_falseleafs": [0, 1, 1],
        "leaf_targetids": [0, 1, 1, 0],
        "leaf_weights": d.typed([1, 2, 3, 4]),
    }
    yield ml("TreeEnsemble", rows(), n_targets=2, tree_roots=[0], ml_opset=5, **numbered)
    yield ml("LinearRegressor", rows(), coefficients=_numbers(d, 2, d.side), targets=2)
    level = {"coefficients": [0.001] * d.side, "intercepts": [0.3], "post_transform": "PROBIT"}
    yield ml("LinearRegressor", rows(), **level)
    for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID"):
        svm = {"kernel_type": kernel, "kernel_params": [0.03, 0.5, 2.0]}
        svm["support_vectors"] = _numbers(d, 3 * d.channels, d.side)
        options = {"coefficients": _numbers(d, 3 * d.channels), "n_supports": 3 * d.channels}
        yield ml("SVMRegressor", rows(), rho=[0.1], **svm, **options)
        svm |= {"coefficients": _numbers(d, 6 * d.channels), "vectors_per_class": [d.channels] * 3}
        svm |= {"prob_a": [-1.0] * 3, "prob_b": [0.1] * 3} if kernel == "RBF" else {}
        yield ml(
            "SVMClassifier", rows(), outputs=2, rho=[0.13] * 3, classlabels_ints=[5, 6, 7], **svm
        )


def features(d, ml):
    def rows():
        return d.x(d.side) if d.form == "lists" else d.x(d.n * d.tokens, d.side)

    yield ml("Scaler", rows(), offset=_numbers(d, d.side), scale=[0.125] * d.side)
    yield ml("Binarizer", rows(), threshold=0.5)
    for norm in ("MAX", "L1", "L2"):
        yield ml("Normalizer", rows(), norm=norm)
    yield ml("Imputer", rows(), imputed_value_floats=_numbers(d, d.side), replaced_value_float=1.0)
    yield ml("Imputer", rows(), imputed_value_int64s=[7], replaced_value_int64=0)
    yield ml("ArrayFeatureExtractor", rows(), ints(3, 0)[:, None], constant=[1])
    yield ml("FeatureVectorizer", rows(), rows(), inputdimensions=[2, d.side + 1])
    yield ml("ZipMap", rows(), classlabels_int64s=list(range(d.side)))
    yield ml("OneHotEncoder", rows(), cats_int64s=[2, 0, 1])
    yield ml("OneHotEncoder", rows(), cats_strings=[*"201"])
    yield ml("CategoryMapper", rows(), cats_int64s=[2, 0, 1], cats_strings=[*"012"])
    columns = {"int64s": [2, 0, 1], "floats": [0.5, 1.0, 0.0], "strings": [*"012"]}
    for keys, values in [("int64s", "floats"), ("floats", "strings"), ("strings", "int64s")]:
        table = {f"keys_{keys}": columns[keys], f"values_{values}": columns[values]}
        yield ml("LabelEncoder", rows(), **table)
    yield ml("LabelEncoder", rows(), classes_strings=[*"012"], ml_opset=1)
    yield ml("DictVectorizer", {"b": 2.0, "z": 1.0}, string_vocabulary=[*"abc"])
    yield ml("CastMap", {3: 2.5, 1: 1.0}, cast_to="TO_INT64", map_form="SPARSE", max_map=5)
    yield ml("CastMap", {3: 2.5, 1: 1.0}, cast_to="TO_STRING")


def text(d):
    words = np.array(["The", "cat", "sat,", "on", "", "a  mat "], object)
    lines = np.array([" ".join(d.rng.choice(words, 9)) for _ in range(d.n * d.tokens)], object)
    yield d.case("RegexFullMatch", lines, pattern=r"The \w+.*")
    yield d.case("StringSplit", lines, outputs=2, maxsplit=4)
    yield d.case("StringSplit", lines, outputs=2, delimiter=" ")
    options = {"case_change_action": "UPPER", "stopwords": ["the"], "locale": "C"}
    yield d.case("StringNormalizer", d.rng.choice(words, d.n * d.tokens), **options)
    for how in ({"tokenexp": r"\w+"}, {"separators": [" ", ","]}, {"separators": [""]}):
        options = {"mark": int("tokenexp" in how), "mincharnum": 1, "pad_value": "#"}
        yield d.case("com.microsoft.Tokenizer", lines, **options, **how)
    grams = {"pool_int64s": [0, 1, 2, 0, 1, 2, 2], "ngram_counts": [0, 3], "max_skip_count": 2}
    grams |= {"min_gram_length": 1, "max_gram_length": 2, "ngram_indexes": [1, 0, 2, 4, 3]}
    for mode in ("TF", "IDF", "TFIDF"):
        weights = [0.1, 0.2, 0.3, 0.4, 0.5]
        yield d.case("TfIdfVectorizer", d.x(d.n * 8, d.tokens), mode=mode, weights=weights, **grams)
