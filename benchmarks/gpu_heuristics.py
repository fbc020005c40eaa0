"""Learns GpuAcc's heuristics for a device, and judges them on shapes that they have not seen.

    python -m benchmarks.gpu_heuristics tuning.json heuristics.json [--shapes 400]

It tunes random convolutions and products exhaustively, in each mode, and learns from them. It then
tunes more random shapes, and the products of the five benchmark models, and compares. What
tuning.json already holds is not tuned again.
"""

import argparse
import itertools
import math
import random
import statistics
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from layertap.runtime.backends import BackendSettings
from layertap.runtime.backends.gpu_acc import GpuAcc
from layertap.runtime.backends.gpu_acc.product import POINTWISE_WINDOW, Precision, Product
from layertap.runtime.backends.gpu_acc.tuning.candidates import by_rule
from layertap.runtime.backends.gpu_acc.tuning.learning import learn
from layertap.runtime.backends.gpu_acc.tuning.tuner import Tuner
from layertap.runtime.backends.gpu_acc.views import View, round_up
from layertap.runtime.graph import Window

from .gpu import MODES, TARGETS, GpuAccCall, seeded_paths
from .models import FOLDER

HELD_OUT = 60
TARGET = 1.15
WIDTHS = [16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024, 1536, 2048]


def convolution(images, size, channels, n, side, stride, residual):
    """Return the product of a padded convolution with a square kernel."""
    steps = (size - 1) // stride + 1
    pads, m = (side // 2,) * 2, images * steps**2
    window = Window((side, side), (stride, stride), (1, 1), pads, pads, (steps, steps))
    a = View.dense((1, 1, images, size, size, channels))
    if side == stride == 1:
        window, a = POINTWISE_WINDOW, View.dense((1, 1, m, 1, 1, channels))
    b, out = View.dense((1, 1, side * side * channels, n)), View.dense((1, 1, m, n))
    return Product(a, b, out, window, residual=View.dense(out.shape) if residual else None)


def random_products(seed):
    """Yield random products, tiny to 40 GFLOP, like the layers of CNNs and transformers."""
    rng = random.Random(seed)
    while True:
        images, kind = rng.choice([1, 1, 1, 2, 4, 8, 16, 24, 32, 48, 64]), rng.random()
        size = round(math.exp(rng.uniform(math.log(6), math.log(120))))
        residual = kind % 0.04 < 0.01
        channels, n = rng.choice(WIDTHS), rng.choice(WIDTHS)
        if kind < 0.05:
            side, n = rng.choice([3, 5, 7]), rng.choice(WIDTHS[:8])
            product = convolution(images, rng.randrange(160, 300), 4, n, side, 2, False)
        elif kind < 0.65:
            side, stride = rng.choice([1, 1, 3]), rng.choice([1, 1, 1, 2])
            product = convolution(images, size, channels, n, side, stride, residual)
        elif kind < 0.97:
            tokens, k, n = rng.choice([1, 50, 100, 150, 200]), *rng.choices(WIDTHS[10:], k=2)
            k, n = k * rng.choice([1, 2]), n * rng.choice([1, 2])
            product = convolution(images * tokens, 1, k, n, 1, 1, residual)
        else:
            tokens, head = round_up(rng.randrange(30, 300), 8), rng.choice([32, 64])
            batch, (k, n) = (images, rng.choice([8, 12, 16])), rng.sample([tokens, head], 2)
            shapes = (tokens, 1, 1, k), (k, n), (tokens, n)
            product = Product(*(View.dense((*batch, *shape)) for shape in shapes))
        if product.problem.flops < 4e10 and max(product.a.size, product.out.size) < 5e7:
            yield product


def in_precision(product, precision):
    """Return a float32 product of dense operands as the lowerings give it in another precision."""
    dtype, tensor = precision
    *images, channels = product.a.shape
    *batch, k, n = product.b.shape
    wide, n = round_up(channels, precision.lanes), round_up(n, precision.lanes)
    b = View.ordered((*batch, k // channels * wide, n), (0, 1, 3, 2) if tensor else range(4), dtype)
    a, out = View.dense((*images, wide), dtype), View.dense((*product.out.shape[:3], n), dtype)
    return replace(product, a=a, b=b, out=out, residual=product.residual and out, tensor=tensor)


def model_products(folder):
    """Every product that the benchmark models' plans ask the tuner about."""
    with patch.object(Tuner, "choose", autospec=True, side_effect=Tuner.choose) as choose:
        for path in seeded_paths(folder, *TARGETS).values():
            with patch.object(GpuAcc, "_takes_symbols", False), GpuAccCall(path, 32):
                pass  # its load has planned a batch of 1 too
    return [call.args[1] for call in choose.call_args_list]


def compare_with_tuned(title, context, heuristics, products):
    """Print how the heuristics' and the rule's choices compare with the tuned ones.

    All three are timed afresh, since the tuner's own best time is the luckiest of many.
    """
    tuner, rows = context.tuner, []
    for problem, product in products.items():
        configs = (
            tuner.choose(product),
            heuristics.choose(problem),
            by_rule(problem, context.device),
        )
        evaluator = tuner.create_evaluator(product)
        times = {config: evaluator.time_ns(config, 11) for config in dict.fromkeys(configs)}
        rows.append([times[config] for config in configs])
    tuner.save()
    for column, name in ((1, "heuristics"), (2, "rule")):
        ratios = sorted(row[column] / row[0] for row in rows)
        total = sum(row[column] for row in rows) / sum(row[0] for row in rows)
        within = sum(ratio <= TARGET for ratio in ratios) / len(ratios)
        print(
            f"{title} ({len(rows)}), {name} / tuned: total {total:.3f}, geometric mean "
            f"{statistics.geometric_mean(ratios):.3f}, worst {ratios[-1]:.2f}, "
            f"{within:.0%} of shapes within {TARGET}"
        )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("tuning", type=Path)
    parser.add_argument("heuristics", type=Path)
    parser.add_argument("--shapes", type=int, default=400, help="how many to learn from")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the models are kept")
    arguments = parser.parse_args()
    held_out = {
        "random shapes": list(itertools.islice(random_products(1), HELD_OUT)),
        "models' shapes": model_products(arguments.folder),
    }
    unseen = {product.problem for products in held_out.values() for product in products}
    fresh = (product for product in random_products(0) if product.problem not in unseen)
    training, results = list(itertools.islice(fresh, arguments.shapes)), {}
    for mode, flags in MODES.items():
        options = {"tuning_level": "exhaustive", "tuning_file": arguments.tuning, **flags}
        context = GpuAcc(BackendSettings(options=options | {"heuristics_file": False})).context
        precision = Precision.on(context.device, context.options.float16, context.options.fast_math)
        for product in (in_precision(product, precision) for product in training):
            context.tuner.choose(product)
            problem = product.problem
            results[problem] = context.tuner.results[problem]
        context.tuner.save()
        heuristics = learn(context.device.name, results)
        heuristics.save(arguments.heuristics)
        for title, products in held_out.items():
            converted = (in_precision(product, precision) for product in products)
            distinct = {product.problem: product for product in converted}
            compare_with_tuned(f"{mode}, {title}", context, heuristics, distinct)


if __name__ == "__main__":
    main()
