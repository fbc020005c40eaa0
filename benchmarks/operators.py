"""Each operator at a real model's sizes, in each type, against onnxruntime on one thread.

python -m benchmarks.operators [PATTERN] [--types TYPE ...] [--all]

It lists the cases that take both over 2 ms and over ten times onnxruntime's time.
"""

import argparse
import logging
import re
import statistics
import time
from functools import partial

from layertap.runtime import InferenceSession
from tests.support.operator_cases import TYPES, cases

from .peers import onnxruntime_session
from .timing import machine, table_head, table_row

LONG_SECONDS, TIMES_SLOWER = 2e-3, 10


def least_seconds(*calls):
    """Each call's least processor time in three rounds, which other work on the machine spares."""

    def timed(call):
        start = time.thread_time()
        call()
        return time.thread_time() - start

    return [min(times) for times in zip(*([*map(timed, calls)] for _ in range(3)), strict=True)]


def measure(case):
    """Our seconds, onnxruntime's, and the backend of the longest row; None if it cannot run."""
    model, feed = case.model()
    try:
        theirs = partial(onnxruntime_session(model.SerializeToString(), 1).run, None, feed)
        theirs()
    except Exception:
        return None
    with InferenceSession(model, threads=1) as session:
        session.run(None, feed)
        times = least_seconds(partial(session.run, None, feed), theirs)
        return *times, max(session.profiler.statistics().layers, key=lambda x: x.total_ns).backend


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.operators")
    parser.add_argument("pattern", nargs="?", default="", help="of the operators' names")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--all", action="store_true", help="list the other cases too")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # of each case that falls to CpuRef
    print(machine(), end="\n\n")
    print(table_head("Case", "Type", "Backend", "layertap ms", "onnxruntime ms", "Ratio"))
    ratios, slow = [], 0
    for dtype in options.types:
        for name, case in cases("large", dtype):
            if re.search(options.pattern, name) and (found := measure(case)):
                ours, theirs, backend = found
                ratios.append(ours / theirs)
                slow += (is_slow := ours > max(LONG_SECONDS, TIMES_SLOWER * theirs))
                if is_slow or options.all:
                    figures = f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{ratios[-1]:.1f}"
                    print(table_row(name, dtype, backend, *figures), flush=True)
    print(
        f"\n{slow} of {len(ratios)} are slow. The median ratio is {statistics.median(ratios):.2f}."
    )


if __name__ == "__main__":
    main()
