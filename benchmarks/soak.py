"""Long runs of the whole product: nothing may grow, and every inference must be accounted for."""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from opentelemetry.sdk.trace import TracerProvider

from layertap import taps
from layertap.exporters import OtlpExporter, PerfettoExporter, PrometheusExporter, TracerExporter
from layertap.exporters.report.live import REUSE_FACTOR
from layertap.pipe import Collector, ProfilingOptions, read_capture
from layertap.runtime import Graph, InferenceSession
from tests.support.collect import collecting
from tests.support.decoders import decoder, step_inputs
from tests.support.outside import eventually
from tests.support.prometheus import get, scrape

from .exporters import SPAWN, helper, receive
from .peers import onnxruntime_session
from .timing import cpu_seconds

MOST_GROWTH_MB = 5
ROUNDS = 10
"""The first is the warm-up. Each process is measured after every one."""
BURST = 5_000
"""Inferences between two flushes. Perfetto takes longer over one than the network does."""
FULL_HISTORY = 30_000
"""The warm-up of a decoder: by then a collector keeps as much of it as it ever will."""
PATIENCE_S = 600
PAGES = ("/", "/explain.json", "/top.json")
RUN = "inference_duration_seconds_count"
FEED = {"x": np.ones((1, 64), np.float32)}


@dataclass(frozen=True)
class Footprint:
    megabytes: float
    threads: int
    descriptors: int

    @classmethod
    def of(cls, pid, looks=30):
        """The least of several looks, since a request has a thread and a socket while it lasts."""
        folder, seen = Path(f"/proc/{pid}"), []
        for _ in range(looks):
            pages = int((folder / "statm").read_text().split()[1])
            counts = (len([*(folder / name).iterdir()]) for name in ("task", "fd"))
            seen.append((pages * os.sysconf("SC_PAGESIZE") / 1e6, *counts))
            time.sleep(0.05 * (looks > 1))
        return cls(*map(min, zip(*seen, strict=True)))


def is_level(name, footprints):
    warm, last = footprints[0], footprints[-1]
    print(f"  {name}, MB by round:", *(f"{each.megabytes:.1f}" for each in footprints))
    growth = max(each.megabytes for each in footprints) - warm.megabytes
    print(
        f"  {name}: {warm.megabytes:.1f} MB, at most {growth:+.1f}, "
        f"at the end {last.megabytes - warm.megabytes:+.1f}; threads {warm.threads} to "
        f"{last.threads}; descriptors {warm.descriptors} to {last.descriptors}"
    )
    same = (warm.threads, warm.descriptors) == (last.threads, last.descriptors)
    return same and growth <= MOST_GROWTH_MB


def all_equal(expected, counts):
    for name, count in counts.items():
        print(f"  {name}: {count:,.0f}" + ("" if count == expected else f", not {expected:,}"))
    return set(counts.values()) == {expected}


def session_with(**profiling):
    graph = Graph("soak")
    x = graph.add_layer("MatMul", graph.add_input("x", (1, 64)), np.eye(64, dtype=np.float32))
    graph.add_output(graph.add_layer("Softmax", x))
    options = ProfilingOptions(**profiling)
    return InferenceSession(graph, backends=["CpuAcc"], threads=2, profiling=options)


def infer(session, count):
    for done in range(0, count, BURST):
        for _ in range(min(BURST, count - done)):
            session.run(None, FEED)
        assert session.runtime.profiling_service.flush(PATIENCE_S)


@contextmanager
def host(folder):
    """`layertap collect` with everything on, and an OTLP receiver behind it."""
    with helper(receive, SPAWN.Value("q")) as pipe:
        receiver, address = pipe.recv(), folder / "socket"
        recording = "--record", folder / "recording", "--record-size", "32MB"
        with collecting("--listen", address, "--otlp", receiver, *recording) as collector:
            collector.address, collector.receiver = address, receiver
            yield collector


def footprint_at_rest(pid):
    """A collector's footprint, or None if it worked meanwhile: explaining borrows megabytes."""
    before, footprint = cpu_seconds(pid), Footprint.of(pid)
    return footprint if cpu_seconds(pid) - before < 0.03 else None


def heard(collector, count):
    """Its metrics once it has caught up, and its footprint after it has served its pages."""

    def caught_up():
        samples = scrape(collector.url)
        total = (samples.total(RUN) or 0) + (samples.total("dropped_inferences_total") or 0)
        return total >= count and samples

    samples = eventually(caught_up, PATIENCE_S)
    before_s = cpu_seconds(collector.pid)
    for page in PAGES:
        get(collector.url + page)
    time.sleep(REUSE_FACTOR * (cpu_seconds(collector.pid) - before_s))  # it keeps its pages
    return samples, eventually(partial(footprint_at_rest, collector.pid), PATIENCE_S)


def collected(samples):
    return {
        "collector, inferences": samples.total(RUN),
        "collector, last layer": samples.total("layer_duration_seconds_count", op="Softmax"),
        "collector, Inferences run": samples.total("pipe_increase_total", counter="Inferences run"),
    }


def inferences(folder, scale):
    """One application with every exporter of its own, and a collector with all of its."""
    each, ours, theirs = int(10_000_000 * scale) // ROUNDS, [], []
    with host(folder) as collector:
        metrics = PrometheusExporter("127.0.0.1:0")
        sinks = [
            metrics,
            OtlpExporter(collector.receiver, metrics=metrics),
            TracerExporter(TracerProvider(), metrics=metrics),
            PerfettoExporter(os.devnull),  # it would come to gigabytes
        ]
        capture = folder / "own.ltap"
        with session_with(address=collector.address, record=capture, sinks=sinks) as session:
            assert session.runtime.profiling_service.wait_for_profiler(PATIENCE_S)
            for done in range(1, ROUNDS + 1):
                infer(session, each)
                _, footprint = heard(collector, done * each)
                own = scrape(metrics.url)
                ours.append(Footprint.of(os.getpid()))
                theirs.append(footprint)
                print(f"  after {done * each:,}: {ours[-1]}, {theirs[-1]}", flush=True)
            accounts = session.runtime.profiling_service.accounting()
        eventually(lambda: not scrape(collector.url).total("processes"), PATIENCE_S)
        counts = collected(scrape(collector.url))
    counts |= {f"written to {Path(name).name}": x.written for name, x in accounts.items()}
    counts["own /metrics"] = own.total(RUN)
    counts["own capture"] = sum(batch.inference_count for batch in read_capture(capture))
    level = is_level("application", ours) & is_level("collector", theirs)
    return level & all_equal(ROUNDS * each, counts)


def sessions(folder, scale):
    """Sessions that attach to one collector, run, and detach."""
    each, runs, ours, theirs = int(1000 * scale) // ROUNDS, 1000, [], []
    with host(folder) as collector:
        for done in range(1, ROUNDS + 1):
            for _ in range(each):
                with session_with(address=collector.address) as session:
                    assert session.runtime.profiling_service.wait_for_profiler(PATIENCE_S)
                    infer(session, runs)
            eventually(lambda: not scrape(collector.url).total("processes"), PATIENCE_S)
            samples, footprint = heard(collector, done * each * runs)
            ours.append(Footprint.of(os.getpid()))
            theirs.append(footprint)
    level = is_level("application", ours) & is_level("collector", theirs)
    return level & all_equal(ROUNDS * each * runs, collected(samples))


def come_and_go(pipe, address):
    while pipe.recv():
        with Collector(address) as collector:
            pipe.recv()
        pipe.send(collector.health().inferences)


def profilers(folder, scale):
    """Collectors that attach to one application and detach. It runs without them, too."""
    each, runs, received, ours = int(1000 * scale) // ROUNDS, 100, 0, []
    address = folder / "socket"
    with helper(come_and_go, address) as pipe, session_with(address=address) as session:
        service = session.runtime.profiling_service
        for _ in range(ROUNDS):
            for _ in range(each):
                infer(session, runs)
                pipe.send(True)
                assert service.wait_for_profiler(PATIENCE_S)
                infer(session, runs)
                pipe.send(False)
                received += pipe.recv()
                eventually(lambda: not service.wait_for_profiler(0), PATIENCE_S)
            ours.append(Footprint.of(os.getpid()))
        account = service.accounting()[str(address)]
    counts = {"run": account.run, "written": account.written, "received": received}
    return is_level("application", ours) & all_equal(2 * ROUNDS * each * runs, counts)


def client(session, runs, barrier):
    os.nice(19)  # a hundred of them would leave the collector no share of a small machine
    assert session.runtime.profiling_service.wait_for_profiler(PATIENCE_S)
    for _ in range(ROUNDS):
        infer(session, runs)
        barrier.wait(PATIENCE_S)
        barrier.wait(PATIENCE_S)  # meanwhile it is measured


def clients(folder, scale, count=100):
    """Forked workers, all connected to one collector and all running."""
    runs, theirs, ours = int(2000 * scale), [], []
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(count + 1)
    with ExitStack() as stack:
        collector = stack.enter_context(host(folder))
        session = stack.enter_context(session_with(address=collector.address))
        work = {"target": client, "args": (session, runs, barrier), "daemon": True}
        workers = [fork.Process(**work) for _ in range(count)]
        for worker in workers:
            worker.start()
        for done in range(1, ROUNDS + 1):
            barrier.wait(PATIENCE_S)
            samples, footprint = heard(collector, done * count * runs)
            connected = samples.total("processes")
            theirs.append(footprint)
            ours.append([Footprint.of(worker.pid, looks=1) for worker in workers])
            barrier.wait(PATIENCE_S)
        for worker in workers:
            worker.join()
        session.close()
        eventually(lambda: not scrape(collector.url).total("processes"), PATIENCE_S)
        counts = collected(scrape(collector.url))
    worst = max(zip(*ours, strict=True), key=lambda x: x[-1].megabytes - x[0].megabytes)
    level = is_level("the client that grew most", worst) & is_level("collector", theirs)
    together = all_equal(count + 1, {"processes, with the parent": connected})
    return level & together & all_equal(ROUNDS * count * runs, counts)


def under_traffic(collector, service, request, inferences):
    """Whether both ends stay level while `request` is repeated. It returns how many it ran."""
    assert service.wait_for_profiler(PATIENCE_S)
    total, ours, theirs = 0, [], []
    for _ in range(ROUNDS):
        goal = max(total + inferences // ROUNDS, FULL_HISTORY)
        while total < goal:
            before, total = total, total + request()
            assert before // BURST == total // BURST or service.flush(PATIENCE_S)
        assert service.flush(PATIENCE_S)
        samples, footprint = heard(collector, total)
        ours.append(Footprint.of(os.getpid()))
        theirs.append(footprint)
    level = is_level("application", ours) & is_level("collector", theirs)
    counted = samples.total("pipe_increase_total", counter="Inferences run")
    return level & all_equal(total, {"inferences": samples.total(RUN), "Inferences run": counted})


def prompt(session, rng):
    """One call of the decoder, on one of 4,000 sets of shapes."""
    tokens, past, batch = rng.integers([1, 0, 1], [21, 100, 3]).tolist()
    session.run(None, step_inputs(tokens, past, batch))
    return 1


def generate(session, rng):
    """A prompt, and then token after token on the cache that the last call gave."""
    length, count = rng.integers([2, 1], [21, 200]).tolist()
    cache = {}
    for tokens, past in [(length, 0), *((1, length + done) for done in range(count))]:
        _, key, value = session.run(None, step_inputs(tokens, past) | cache)
        cache = {"past_key": key, "past_value": value}
    return 1 + count


def on_our_runtime(folder, request, inferences):
    with host(folder) as collector:
        options, rng = ProfilingOptions(address=collector.address), np.random.default_rng(0)
        with InferenceSession(decoder().SerializeToString(), threads=1, profiling=options) as model:
            service = model.runtime.profiling_service
            return under_traffic(collector, service, partial(request, model, rng), inferences)


def shapes(folder, scale):
    """A decoder whose every call has other shapes than the last."""
    return on_our_runtime(folder, prompt, int(100_000 * scale))


def generation(folder, scale):
    """The same decoder generates sequences of random lengths."""
    return on_our_runtime(folder, generate, int(100_000 * scale))


def tapped(folder, scale):
    """The same generation on onnxruntime, through its tap."""
    with (
        host(folder) as collector,
        taps.install(ProfilingOptions(address=collector.address)) as tap,
    ):
        model = onnxruntime_session(decoder().SerializeToString(), 1)
        request = partial(generate, model, np.random.default_rng(0))
        return under_traffic(collector, tap, request, int(100_000 * scale))


PARTS = {
    part.__name__: part
    for part in (inferences, sessions, profilers, clients, shapes, generation, tapped)
}


def passes(name, scale):
    """In a process of its own, where no earlier part has left free memory to hide growth in."""
    print(f"{name}: {PARTS[name].__doc__}", flush=True)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(PARTS[name], Path(folder), scale).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--scale", type=float, default=1, help="a share of the full length")
    arguments = parser.parse_args()
    missed = [name for name in arguments.only or PARTS if not passes(name, arguments.scale)]
    raise SystemExit(f"missed the target: {', '.join(missed)}" if missed else 0)
