"""CpuAcc with profiling on, against onnxruntime and OpenVINO with theirs off."""

import argparse
from pathlib import Path

from . import footprint, latency, shapes
from .models import FOLDER, NAMES
from .timing import print_parts

PARTS = {
    "latency": latency.against_peers,
    "shapes": shapes.traffic,
    "profiling": latency.cost_of_profiling,
    "special": latency.cost_of_special_values,
    "batch": latency.cost_of_a_batch,
    "start": footprint.start_and_memory,
    "fast_math": latency.fast_math,
    "split_products": latency.split_products,
}
ONLY_BY_NAME = ("fast_math", "split_products")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=PARTS,
        default=[part for part in PARTS if part not in ONLY_BY_NAME],
        help="these parts; fast_math and split_products are for a Xeon, and run only if named",
    )
    parser.add_argument(
        "--models",
        nargs="+",
        default=latency.MODELS,
        metavar="MODEL[:TOKENS]",
        help="for the latency table: names from benchmarks/models.py, or ONNX files",
    )
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=4.0, help="of measuring, for each row")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where models are kept")
    parser.add_argument("--no-openvino", dest="openvino", action="store_false")
    parser.add_argument(
        "--by-kind", action="store_true", help="follow the latency table with the time by operator"
    )
    options = parser.parse_args()
    for name, _, _ in (model.partition(":") for model in options.models):
        if not (Path(name).is_file() if name.endswith(".onnx") else name in NAMES):
            parser.error(f"{name!r} is neither an ONNX file nor one of {', '.join(NAMES)}")
    print_parts(PARTS, options)


if __name__ == "__main__":
    main()
