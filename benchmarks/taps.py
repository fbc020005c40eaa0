"""What the taps cost at the default budget, and whether they agree with the runtimes' profilers.

python -m benchmarks.taps [--seconds S] [onnxruntime] [torch] [openvino] [litert] [memory]
"""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

from layertap import taps
from layertap.pipe import ProfilingOptions, read_capture
from layertap.pipe.statistics import Statistics

from .tapped_models import RUNTIMES, Case, on_onnxruntime
from .timing import machine, parse_parts, resident_bytes, table_head, table_row

SMALL_TARGET, LARGE_TARGET, BACKGROUND_TARGET, SHARE_TARGET = 0.05, 0.015, 0.01, 0.05
TURN_S = 0.01
WARM_UP_S = 3
"""The first calls are sampled densely, whatever the budget."""
MEMORY_CALLS = 1_000_000


def repeat(call, seconds: float) -> int:
    deadline, count = time.perf_counter() + seconds, 0
    while time.perf_counter() < deadline:
        call()
        count += 1
    return count


def calling_thread(case: Case, seconds: float) -> tuple[float, float, float]:
    """An untapped call's seconds, and the share that the tap adds, with its standard error.

    The two take turns. All of their processor time is summed, so the sampled calls count in full.
    """
    count = max(repeat(case.call, 10 * TURN_S) // 10, 1)
    tapped, plain, deadline = [], [], time.perf_counter() + seconds
    rivals = [(tapped, case.call), (plain, case.untapped)]
    while time.perf_counter() < deadline:
        rivals.reverse()
        for times, call in rivals:
            start = time.thread_time()
            for _ in range(count):
                call()
            times.append(time.thread_time() - start)
    added = [a - b for a, b in zip(tapped, plain, strict=True)]
    usual, error = statistics.mean(plain), statistics.stdev(added) / len(added) ** 0.5
    return usual / count, statistics.mean(added) / usual, error / usual


def background(case: Case, seconds: float) -> float:
    """The other threads' processor time over the caller's, which runs the model flat out.

    On a busy machine the caller gets less than a core, and this overstates the share of one.
    """
    process, thread = time.process_time(), time.thread_time()
    repeat(case.call, seconds)
    thread = time.thread_time() - thread
    return (time.process_time() - process) / thread - 1


def share_gap(capture: Path, expected: dict[str, float]) -> float:
    """The largest difference in an operator type's share of the time in layers."""
    recorded, times = Statistics(), Counter()
    for batch in read_capture(capture, symbolic_plans=True):
        recorded.write(batch)
    for layer in max(recorded.networks(), key=lambda network: network.inferences).layers:
        times[layer.op] += layer.total_ns or 0
    return max(abs(times[op] / times.total() - expected.get(op, 0)) for op in {*times, *expected})


def measure(runtime: str, is_small: bool, seconds: float, folder: Path) -> str:
    make, width = RUNTIMES[runtime]
    service = taps.install(ProfilingOptions(record=folder / "capture.ltap", address=()))
    case = make(width if is_small else None, folder)
    repeat(case.call, WARM_UP_S)
    call_s, added, error = calling_thread(case, seconds)
    others = background(case, seconds / 2)
    service.close()
    gap = "-"
    if case.own_profile and not is_small:
        gap = f"{100 * share_gap(folder / 'capture.ltap', case.own_profile()):.1f}"
    target = SMALL_TARGET if is_small else LARGE_TARGET
    cost = f"{added:.1%} ± {error:.1%} ({target:.1%})"
    return table_row(runtime, f"{call_s * 1e6:,.0f} µs", cost, f"{others:.2%}", gap)


def memory(folder: Path) -> str:
    taps.install(ProfilingOptions(record=folder / "memory.ltap", address=()))
    case, sizes = on_onnxruntime(8, folder), []
    for _ in range(5):
        for _ in range(MEMORY_CALLS // 5):
            case.call()
        sizes.append(f"{resident_bytes() / 2**20:.1f}")
    return f"Resident MiB after each fifth of {MEMORY_CALLS:,} calls: {', '.join(sizes)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=24, help="of turns, for each model")
    options = parse_parts(parser, [*RUNTIMES, "memory"])
    print(machine(), end="\n\n")
    titles = "Runtime", "Call", "Calling thread (target)", f"Background ({BACKGROUND_TARGET:.0%})"
    print(table_head(*titles, f"Shares differ by, in points ({100 * SHARE_TARGET:.0f})"))
    with tempfile.TemporaryDirectory() as folder:
        for runtime in filter(RUNTIMES.__contains__, options.parts):
            for is_small in False, True:
                print(measure(runtime, is_small, options.seconds, Path(folder)), flush=True)
        if "memory" in options.parts:
            print(f"\n{memory(Path(folder))}")


if __name__ == "__main__":
    main()
