"""Writes scikit-learn's default forest of 100 trees, fitted to the digits that come with it.

python benchmarks/exports/forest.py FOLDER, with scikit-learn and skl2onnx installed
"""

import sys
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier


def main(folder):
    x, y = load_digits(return_X_y=True)
    x = x.astype(np.float32)
    forest = RandomForestClassifier(100, random_state=0).fit(x[100:], y[100:])
    np.save(Path(folder, "forest_rows.npy"), x[:100])
    for name, zipmap in {"forest": True, "forest_tensors": False}.items():
        model = to_onnx(forest, x[:1], options={"zipmap": zipmap})
        Path(folder, f"{name}.onnx").write_bytes(model.SerializeToString())


if __name__ == "__main__":
    main(sys.argv[1])
