"""Detectors and a forest, as their frameworks export them, against onnxruntime.

python -m benchmarks.detectors_and_trees [NAME ...]
"""

import argparse
from functools import partial

import numpy as np

from layertap.runtime import InferenceSession

from .exports import exported
from .models import FOLDER, sample_inputs
from .peers import onnxruntime_session
from .timing import interleaved, machine, parse_parts, table_head, table_row

CASES = {
    # name: the script that exports it, its file, and the rows to feed a forest
    "rt_detr": ("rt_detr", "rt_detr", None),
    "yolo_nms": ("yolo", "yolo_nms", None),
    **{
        f"{file}:{rows}": ("forest", file, rows)
        for file in ("forest", "forest_tensors")
        for rows in (1, 100)
    },
}


def difference(ours, theirs, in_any_order):
    """The largest difference between two results, over the largest value.

    Detections whose scores nearly tie may change places, so each is compared with the nearest.
    """
    if isinstance(theirs, list):  # ZipMap's
        ours, theirs = (np.array([[*row.values()] for row in x]) for x in (ours, theirs))
    if in_any_order:
        gaps = abs(ours[..., None, :] - theirs[..., None, :, :]).max(-1).min(-1)
    else:
        gaps = abs(ours - theirs)
    return gaps.max() / max(abs(theirs).max(), 1)


def compare(name, threads, seconds):
    script, file, rows = CASES[name]
    path = exported(script, f"{file}.onnx", FOLDER)
    peer = onnxruntime_session(path, threads)
    feed = sample_inputs(peer.get_inputs())
    if rows:
        feed = dict.fromkeys(feed, np.load(FOLDER / "forest_rows.npy")[:rows])
    with InferenceSession(path, threads=threads) as session:
        pairs = zip(session.run(None, feed), peer.run(None, feed), strict=True)
        error = max(difference(*pair, in_any_order=not rows) for pair in pairs)
        rivals = {"us": partial(session.run, None, feed), "ort": partial(peer.run, None, feed)}
        us, theirs = interleaved(rivals, seconds).values()
        layers = session.profiler.statistics().layers
    native = sum(x.total_ns for x in layers if x.backend == "CpuAcc")
    share = native / sum(x.total_ns for x in layers)
    return (
        f"{us * 1e3:.3f}",
        f"{theirs * 1e3:.3f}",
        f"{us / theirs:.2f}",
        f"{share:.0%}",
        f"{error:.0e}",
    )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.detectors_and_trees")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=3.0, help="of measuring, for each row")
    options = parse_parts(parser, CASES)
    print(machine(), end="\n\n")
    titles = "layertap ms", "onnxruntime ms", "Over onnxruntime", "On CpuAcc", "Error"
    print(table_head("Model", "Threads", *titles))
    for name in options.parts:
        for threads in options.threads:
            print(table_row(name, threads, *compare(name, threads, options.seconds)), flush=True)


if __name__ == "__main__":
    main()
