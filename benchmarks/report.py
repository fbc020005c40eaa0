"""Time and memory of `layertap report --html` as a capture grows, and how fast its page answers.

python -m benchmarks.report
python -m benchmarks.report --page [CAPTURE]   by default, on 20,000 layers; needs chromium
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from layertap.pipe.capture.writer import CaptureFile
from tests.support import batches

CASES = (
    # layers, layer executions, inferences a batch
    (100, 1_000_000, 100),
    (100, 10_000_000, 100),
    (100, 30_000_000, 100),
    (100, 10_000_000, 1),
    (25, 10_000_000, 1),
    (4, 10_000_000, 1000),
    (2_000, 10_000_000, 5),
    (20_000, 10_000_000, 5),
)


def write(path, layers, executions, each):
    """Seeded times in which one layer doubles half-way, through the real encoder."""
    names = (f"blocks.{i // 20}.part{i % 20}" for i in range(layers))
    plan, capture = batches.tree_plan(dict.fromkeys(names)), CaptureFile(path)
    times_ns = np.random.default_rng(0).lognormal(8, 0.1, (16, each, layers))
    count, start_ns = executions // layers // each, 0
    for number in range(count):
        if number == count // 2:
            times_ns[..., 1] *= 2
        runs = batches.inferences(
            plan, times_ns[number % 16], first=number * each, start_ns=start_ns
        )
        capture.write(batches.batch(runs, announce=not number))
        start_ns = int(runs.end_ns[-1])
    capture.close()


def measure(capture):
    """Seconds and peak megabytes of the whole command."""
    page = capture.with_suffix(".html")
    command = [sys.executable, "-m", "layertap", "report", capture, "--html", page]
    start = time.perf_counter()
    child = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0 and page.stat().st_size
    return time.perf_counter() - start, usage.ru_maxrss / 1000


PAGE_STEPS = {
    "a range": "choose({range: rangeText(chosenNetwork().extent.map((n) => n * 0.75))})",
    "by module": "choose({by: 'module'})",
    "a comparison": "byId('compare').click()",
    "by operator": "choose({by: 'op'})",
    "all again": "choose({range: '', baseline: '', by: ''})",
    "a search": "choose({search: '7'})",
    "sorted by p99": "choose({search: '', sort: 'p99'})",
}


def measure_page(file):
    """Print how long Chromium takes to open the page, and to draw it after each step."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def cpu_s():
            metrics = tools.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

        print(f"{file.stat().st_size / 1e6:.1f} MB\n{'':14} {'seconds':>8} {'CPU':>6}")
        for name, script in {"opening": None, **PAGE_STEPS}.items():
            start, before_s = time.perf_counter(), cpu_s() if script else 0
            page.evaluate(script) if script else page.goto(file.as_uri())
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
            print(f"{name:14} {time.perf_counter() - start:8.2f} {cpu_s() - before_s:6.2f}")


def page_of(capture):
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "run.ltap")
        copy.symlink_to(Path(capture).resolve()) if capture else write(copy, *CASES[-1])
        measure(copy)
        measure_page(copy.with_suffix(".html"))


def measure_cases():
    print(f"{'layers':>7} {'executions':>11} {'a batch':>8} {'seconds':>8} {'MB':>5}")
    with tempfile.TemporaryDirectory() as scratch:
        for layers, executions, each in CASES:
            write(capture := Path(scratch, "run.ltap"), layers, executions, each)
            seconds, megabytes = measure(capture)
            print(
                f"{layers:7,} {executions:11,} {each:8} {seconds:8.1f} {megabytes:5.0f}", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", nargs="?", const="", metavar="CAPTURE")
    given = parser.parse_args().page
    if given is None:
        measure_cases()
    else:
        page_of(given)


if __name__ == "__main__":
    main()
