"""Writes the models in this folder: small exports of scikit-learn, XGBoost and LightGBM.

Run it with scikit-learn, skl2onnx, xgboost, lightgbm, onnxmltools and pandas installed.
"""

from pathlib import Path

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn import ensemble, linear_model, naive_bayes, neighbors, preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

rng = np.random.default_rng(0)
X = rng.standard_normal((120, 4)).astype(np.float32)
REAL = X[:, 0] - X[:, 1] * X[:, 2] + X[:, 3] / 2
TWO, THREE = (REAL > 0).astype(int), np.digitize(REAL, [-0.5, 0.5])
WORDS = np.array(["ant", "bee", "cat"])
HOLED = np.where(rng.random(X.shape) < 0.1, np.nan, X).astype(np.float32)
SMALL = {"n_estimators": 5, "max_depth": 3, "random_state": 0}


def scikit_learn():
    def fitted(model, y, x=X, **options):
        return to_onnx(model.fit(x, y), x[:1], options=options or None)

    yield "forest_two", fitted(ensemble.RandomForestClassifier(**SMALL), TWO * 4 + 3)
    yield "forest_words", fitted(ensemble.RandomForestClassifier(**SMALL), WORDS[THREE])
    yield "forest_two_words", fitted(ensemble.ExtraTreesClassifier(**SMALL), WORDS[TWO])
    yield "forest_targets", fitted(ensemble.RandomForestRegressor(**SMALL), np.c_[REAL, TWO])
    yield "boosting_two", fitted(ensemble.GradientBoostingClassifier(**SMALL), TWO)
    boosting = ensemble.GradientBoostingClassifier(**SMALL)
    yield "boosting_raw", fitted(boosting, TWO, raw_scores=True, zipmap=False)
    yield "boosting_three", fitted(ensemble.GradientBoostingClassifier(**SMALL), THREE)
    yield (
        "isolation",
        to_onnx(
            ensemble.IsolationForest(n_estimators=2, max_samples=16, random_state=0).fit(X),
            X[:1],
            target_opset={"": 18, "ai.onnx.ml": 3},
        ),
    )
    scaled = make_pipeline(
        SimpleImputer(), preprocessing.StandardScaler(), linear_model.LogisticRegression()
    )
    yield "logistic_two", fitted(scaled, TWO, HOLED)
    yield "logistic_words", fitted(linear_model.LogisticRegression(), WORDS[THREE])
    yield "logistic_integers", fitted(scaled[1:], THREE, (X * 9).astype(np.int64))
    yield (
        "ridge",
        fitted(make_pipeline(preprocessing.Normalizer("max"), linear_model.Ridge()), REAL),
    )
    yield "linear_svc", fitted(svm.LinearSVC(), TWO)
    yield "binarised", fitted(make_pipeline(preprocessing.Binarizer(), svm.LinearSVR()), REAL)
    yield "svc_two", fitted(svm.SVC(), TWO[:40], X[:40])
    yield "svc_three", fitted(svm.SVC(kernel="poly"), THREE[:40], X[:40])
    yield "svc_probabilities", fitted(svm.SVC(probability=True, random_state=0), THREE[:40], X[:40])
    yield "svr", fitted(svm.SVR(kernel="sigmoid"), REAL[:40], X[:40])
    yield "one_class_svm", fitted(svm.OneClassSVM(), None, X[:40])
    yield "bayes", fitted(naive_bayes.GaussianNB(), THREE)
    yield "neighbours", fitted(neighbors.KNeighborsClassifier(3), THREE[:30], X[:30])
    yield "perceptron", fitted(MLPClassifier((5,), max_iter=20, random_state=0), THREE)
    table = pd.DataFrame({"a": X[:, 0], "b": WORDS[THREE].astype(object), "c": TWO})
    columns = make_column_transformer(
        (preprocessing.StandardScaler(), ["a"]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["b", "c"]),
        (preprocessing.OrdinalEncoder(), ["b"]),
    )
    yield "columns", fitted(make_pipeline(columns, linear_model.Ridge()), REAL, table)
    texts = np.array([" ".join(rng.choice(WORDS, 4)) for _ in TWO])
    counts = TfidfVectorizer(ngram_range=(1, 2))
    pipeline = make_pipeline(counts, linear_model.LogisticRegression()).fit(texts, TWO)
    types, options = [("X", data_types.StringTensorType([None, 1]))], {id(counts): {"locale": "C"}}
    yield "text", to_onnx(pipeline, initial_types=types, options=options)
    entry = data_types.DictionaryType(
        data_types.StringTensorType([1]), data_types.FloatTensorType([1])
    )
    vectoriser = DictVectorizer().fit([dict.fromkeys(WORDS.tolist(), 1.0)])
    yield "dictionary", to_onnx(vectoriser, initial_types=[("X", entry)])


def boosters():
    types = [("X", FloatTensorType([None, 4]))]
    for name, y in {"two": TWO, "three": THREE, "real": REAL}.items():
        kind = "Regressor" if name == "real" else "Classifier"
        model = getattr(xgboost, f"XGB{kind}")(**SMALL).fit(HOLED, y)
        yield f"xgboost_{name}", onnxmltools.convert_xgboost(model, initial_types=types)
        model = getattr(lightgbm, f"LGBM{kind}")(verbose=-1, **SMALL).fit(HOLED, y)
        yield f"lightgbm_{name}", onnxmltools.convert_lightgbm(model, initial_types=types)
    grouped = np.c_[X[:, :3], rng.integers(0, 4, len(X))].astype(np.float32)
    model = lightgbm.LGBMRegressor(verbose=-1, min_child_samples=5, **SMALL)
    model.fit(grouped, REAL + 3 * (grouped[:, 3] % 2), categorical_feature=[3])
    yield "lightgbm_categories", onnxmltools.convert_lightgbm(model, initial_types=types)


if __name__ == "__main__":
    for name, model in (*scikit_learn(), *boosters()):
        Path(__file__).with_name(f"{name}.onnx").write_bytes(model.SerializeToString())
