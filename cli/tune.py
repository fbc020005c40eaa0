"""`layertap tune`: searches for GpuAcc's fastest kernels for a model, and measures the gain."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer

from ..errors import ConfigurationError
from ..text import counted, duration, printable

if TYPE_CHECKING:
    from ..runtime import Graph, Runtime
    from ..runtime.backends.gpu_acc import GpuAcc
    from ..runtime.backends.gpu_acc.tuning.tuner import Progress

_BACKENDS = ["GpuAcc", "CpuAcc", "CpuRef"]
_COMPARE_S = 1.0
_MIN_ROUNDS = 5


def tune(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX or TFLite file.")],
    level: Annotated[
        Literal["none", "rapid", "normal", "exhaustive"],
        typer.Option(case_sensitive=False, help="How hard to search; none only compares."),
    ] = "normal",
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", metavar="NAME=1x128", help="An input's shape. Free sizes are 1."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="TEXT", help="gpu, cpu, or part of a device's name.")
    ] = None,
    fast_math: Annotated[
        bool, typer.Option("--fast-math", help="Tune the kernels of GpuAcc's fast_math.")
    ] = False,
    float16: Annotated[
        bool, typer.Option("--float16", help="Tune the kernels of GpuAcc's float16.")
    ] = False,
    file: Annotated[
        Path | None,
        typer.Option(metavar="F.json", help="The tuning file. Default: the one that GpuAcc reads."),
    ] = None,
    heuristics: Annotated[
        Path | None,
        typer.Option(metavar="F.json", help="Also write heuristics, learned from the whole file."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find GpuAcc's fastest kernels for a model on this device, and show the gain."""
    from ..runtime import CreationOptions, Runtime, load_model
    from ..runtime.backends.gpu_acc.tuning.learning import learn
    from .inputs.model_inputs import feeds_for

    def start(**more: Any) -> Runtime:
        options = {"device": device, "fast_math": fast_math, "float16": float16, **more}
        return Runtime(CreationOptions(backend_options={"GpuAcc": options}))

    _check_targets(model, file, heuristics)
    graph = load_model(model)
    feeds = feeds_for(graph.inputs, [], shapes or [])
    with start(tuning_file=False) as plain, start(tuning_level=level, tuning_file=file) as tuned:
        tuned.device_spec._choose(["GpuAcc"])
        backend = cast("GpuAcc", tuned.device_spec.backend("GpuAcc"))
        tuner = backend.context.tuner
        assert tuner.file is not None
        known = dict(tuner.results)
        with _progress() as tuner.progress:
            run_tuned = _load_and_warm_up(tuned, graph, feeds)
        if tuner.save_failure:
            raise ConfigurationError(tuner.save_failure)
        untuned_ns, tuned_ns = _median_times_ns(_load_and_warm_up(plain, graph, feeds), run_tuned)
    if heuristics and not tuner.results:
        raise ConfigurationError("--heuristics: there is no tuning result to learn from")
    if heuristics:
        learn(backend.device.name, tuner.results).save(heuristics.resolve())
    report = {
        "device": backend.device.name,
        "level": level,
        "file": str(tuner.file.path),
        "products_tuned": sum(known.get(key) is not new for key, new in tuner.results.items()),
        "products_in_file": len(tuner.results),
        "untuned_ns": untuned_ns,
        "tuned_ns": tuned_ns,
    }
    print(json.dumps(report, indent=2) if as_json else _summary(report))


def _check_targets(model: Path, file: Path | None, heuristics: Path | None) -> None:
    for flag, path in (("--file", file), ("--heuristics", heuristics)):
        if path is not None and (
            not path.parent.is_dir() or (path.exists() and not path.is_file())
        ):
            raise ConfigurationError(f"{flag} {path}: not a file in an existing folder")
    paths = [path.resolve() for path in (model, file, heuristics) if path]
    if len(set(paths)) < len(paths):
        raise ConfigurationError("the model, --file and --heuristics must be different files")


def _load_and_warm_up(
    runtime: "Runtime", graph: "Graph", feeds: Mapping[Any, Any]
) -> Callable[[], object]:
    """Load the graph, run it once to prepare its plan, and return a function that runs it."""
    from ..runtime import optimize

    network = runtime.load_network(optimize(graph, _BACKENDS, runtime.device_spec))
    runtime.enqueue_workload(network, feeds)
    return lambda: runtime.enqueue_workload(network, feeds)


def _median_times_ns(*runs: Callable[[], object]) -> list[int]:
    """Time each function. The calls are interleaved, so that clock speed affects all alike."""
    times_ns: list[list[int]] = [[] for _ in runs]
    deadline = time.monotonic() + _COMPARE_S
    while len(times_ns[0]) < _MIN_ROUNDS or time.monotonic() < deadline:
        for run, times in zip(runs, times_ns, strict=True):
            start_ns = time.perf_counter_ns()
            run()
            times.append(time.perf_counter_ns() - start_ns)
    return [statistics.median_low(times) for times in times_ns]


@contextmanager
def _progress() -> Iterator["Progress"]:
    """Yield the tuner's progress callback.

    It prints a line for each matrix product, and on a terminal a bar for its candidates.
    """
    from rich.console import Console
    from rich.progress import Progress

    hidden = not sys.stderr.isatty()
    with Progress(console=Console(stderr=True), transient=True, disable=hidden) as bar:
        task = bar.add_task("loading", total=None)

        def show(problem: Any, tried: int, total: int) -> None:
            name = (
                f"product {problem.batch} x [{problem.m}, {problem.k}] @ [{problem.k}, {problem.n}]"
            )
            bar.update(task, description=name, completed=tried, total=total)
            if tried == total:
                print(f"{name}: {counted(total, 'candidate')}", file=sys.stderr)

        yield show


def _summary(report: Mapping[str, Any]) -> str:
    before, after = report["untuned_ns"], report["tuned_ns"]
    lines = (
        f"Tuned {counted(report['products_tuned'], 'product')} on {report['device']}.",
        f"An inference takes {duration(before)} untuned and {duration(after)} tuned: "
        f"{before / after:.2f} times the speed.",
        f"{report['file']} holds {counted(report['products_in_file'], 'product')}.",
    )
    return "\n".join(map(printable, lines))
