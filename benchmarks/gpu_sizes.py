"""What a size costs on GpuAcc the first time: the part `sizes` of benchmarks.gpu."""

import itertools
import time

import numpy as np
import onnx

from layertap.runtime import InferenceSession

from .models import sample_inputs
from .timing import table_head, table_row


def print_first_calls(encoder_path, classifier_path):
    """Print a table for the lengths and batches of an encoder, and the sizes of an image."""
    classifier = onnx.load(classifier_path)
    *_, height, width = classifier.graph.input[0].type.tensor_type.shape.dim
    height.dim_param, width.dim_param = "height", "width"
    sides = range(160, 321, 11)
    traffic = {
        "MiniLM, 8 to 256 tokens": (encoder_path, [(1, n) for n in range(8, 257)]),
        "MiniLM at 32 tokens, batch 2 to 64": (encoder_path, [(n, 32) for n in range(2, 65)]),
        "MobileNetV2, sides of 160 to 320": (classifier, [*itertools.product([1], sides, sides)]),
    }
    columns = "Sizes", "Repeated, µs", "A first call adds", "At the 90th percentile"
    print(table_head("Traffic", *columns, "Adds over 2 ms", "Most, ms", "Programs built"))
    for title, (model, sizes) in traffic.items():
        print(table_row(title, len(sizes), *_first_calls(model, sizes)), flush=True)


def _first_calls(model, sizes):
    """Send each size three times, in random order, from the moment that the model has loaded."""
    options = {"GpuAcc": {"tuning_file": False, "float16": True}}
    with InferenceSession(model, backends=["GpuAcc"], backend_options=options) as session:
        built = session.runtime.device_spec.backend("GpuAcc").context.programs.built
        built_at_load, times_us = len(built), []
        for size in np.random.default_rng(0).permutation(sizes).tolist():
            feed = _feed(session.get_inputs(), *size)
            times_us.append([_microseconds(session, feed) for _ in range(3)])
        programs = len(built) - built_at_load
    first_us, *repeats_us = np.transpose(times_us)
    repeated_us = np.mean(repeats_us, axis=0)
    added_us = first_us - repeated_us
    usual = np.median(repeated_us), *np.percentile(added_us, [50, 90])
    rare = (added_us > 2000).sum(), added_us.max() / 1e3
    return *(f"{x:.0f}" for x in (*usual, *rare)), programs


def _feed(inputs, batch, *sizes):
    if len(sizes) == 1:
        return sample_inputs(inputs, batch, *sizes)
    return {"input": np.random.default_rng(0).standard_normal((batch, 3, *sizes), np.float32)}


def _microseconds(session, feed):
    start = time.perf_counter()
    session.run(None, feed)
    return (time.perf_counter() - start) * 1e6
