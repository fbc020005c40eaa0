"""What exporting costs: spans against the SDK's own path, scrapes, and a receiver's outage."""

import argparse
import multiprocessing
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from prometheus_client import CollectorRegistry, generate_latest

from layertap.exporters import Metrics, OtlpExporter, PrometheusExporter, TracerExporter
from layertap.pipe import ProfilingOptions
from layertap.runtime import Graph, InferenceSession
from tests.support.batches import batch, inferences, plan
from tests.support.otlp import Receiver, Reply
from tests.support.outside import free_port

from .timing import machine

ROUNDS = 5
SPAWN = multiprocessing.get_context("spawn")


@contextmanager
def helper(function, *arguments):
    """A process that stands in for a server elsewhere. Gives our end of a pipe to it."""
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=function, args=(theirs, *arguments), daemon=True)
    process.start()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def receive(pipe, count):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            traces = body if self.path == "/v1/traces" else b""
            for resource in ExportTraceServiceRequest.FromString(traces).resource_spans:
                count.value += sum(len(scope.spans) for scope in resource.scope_spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    pipe.send(f"http://127.0.0.1:{server.server_port}")
    server.serve_forever()


def spans():
    """The same spans, with the same attributes, from a batch to a receiver that decodes them."""
    news, total = batch(inferences(plan([f"layer{i}" for i in range(63)]), 1000, 160)), 160 * 64

    def bulk(url):
        with closing(OtlpExporter(url, signals=["traces"], sample_ratio=1)) as exporter:
            exporter.write(news)

    def sdk(url):
        provider = TracerProvider()
        exporter = OTLPSpanExporter(f"{url}/v1/traces")
        provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=total))
        TracerExporter(provider, sample_ratio=1, max_spans_per_second=total).write(news)
        provider.shutdown()

    count, rates = SPAWN.Value("q"), {bulk: [], sdk: []}
    with helper(receive, count) as pipe:
        url = pipe.recv()
        for _ in range(ROUNDS):
            for path, found in rates.items():
                count.value, began = 0, time.perf_counter()
                path(url)
                found.append(total / (time.perf_counter() - began))
                assert count.value == total
    ours, theirs = map(statistics.median, rates.values())
    print(f"spans a second: bulk {ours:,.0f}, SDK {theirs:,.0f}: {ours / theirs:.0f}x")
    return ours >= 5 * theirs


def fetch(url):
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("GET", "/metrics", headers={"Accept": "application/openmetrics-text"})
        return connection.getresponse().read()


def milliseconds(function):
    began = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - began)


def scrape():
    registry, chain = CollectorRegistry(), plan([f"/block{i}/conv/Conv" for i in range(2000)])
    layer_ns = np.random.default_rng(0).integers(1000, 10**6, (100, 2000))
    with closing(PrometheusExporter("127.0.0.1:0", registry=registry)) as exporter:
        exporter.write(batch(inferences(chain, layer_ns)))
        paths = (lambda: fetch(exporter.url)), (lambda: generate_latest(registry))
        times = np.array([list(map(milliseconds, paths)) for _ in range(15)])
    ours, theirs = np.median(times, axis=0)
    print(
        f"scrape of 2,000 layers: {ours:.1f} ms (the first, {times[0, 0]:.1f} ms);"
        f" prometheus_client's writer alone: {theirs:.1f} ms"
    )
    return times[:, 0].max() < 100


def scrape_on_request(pipe, url):
    while True:
        pipe.send(len(fetch(url)))
        pipe.recv()


FEED = {"x": np.ones((1, 64), np.float32)}


def chain_session(layers, sink):
    graph = Graph("chain")
    x = graph.add_input("x", (1, 64))
    for _ in range(layers):
        x = graph.add_layer("MatMul", x, np.eye(64, dtype=np.float32))
    graph.add_output(x)
    return InferenceSession(graph, threads=1, profiling=ProfilingOptions(sinks=[sink]))


def toll(layers, window_s=0.04, pairs=150):
    """Work lost to one scrape, from paired windows: 1% of a whole second would drown in noise.

    The exporter is in the application, and shares its GIL and its only core.
    """

    def runs(scraping):
        count, began = 0, time.perf_counter()
        if scraping:
            scraper.send(None)
        while (elapsed := time.perf_counter() - began) < window_s or (
            scraping and not scraper.poll()
        ):
            session.run(None, FEED)
            count += 1
        if scraping:
            scraper.recv()
        return count, elapsed

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    exporter = PrometheusExporter("127.0.0.1:0")
    with chain_session(layers, exporter) as session:
        runs(False)
        os.sched_setaffinity(0, {max(cores)})
        with helper(scrape_on_request, exporter.url) as scraper:
            os.sched_setaffinity(0, {min(cores)})
            scraper.recv()
            lost_s = []
            for _ in range(pairs):
                (alone, alone_s), (scraped, scraped_s) = runs(False), runs(True)
                lost_s.append(scraped_s - scraped * alone_s / alone)
    os.sched_setaffinity(0, cores)
    low, median, high = np.quantile(lost_s, [0.25, 0.5, 0.75])
    print(
        f"a scrape each second, {layers:,} layers: {median:.2%} of throughput"
        f" (quartiles {low:.2%} and {high:.2%})"
    )
    return median < 0.01


def outage(rounds=8, count=2000):
    """Inference times while the receiver is out, against the same session with metrics alone."""
    never = threading.Event()
    with Receiver(otherwise=Reply(after=never)) as slow, Receiver(otherwise=Reply(429)) as busy:
        urls = {"down": f"http://127.0.0.1:{free_port()}", "slow": slow.url, "429": busy.url}
        sinks = {"none": Metrics()} | {case: OtlpExporter(url) for case, url in urls.items()}
        sessions = {case: chain_session(100, sink) for case, sink in sinks.items()}
        times = {case: [] for case in sessions}
        for _ in range(rounds):
            for case, session in sessions.items():
                run = partial(session.run, None, FEED)
                times[case] += [milliseconds(run) for _ in range(count)]
                session.runtime.profiling_service.flush()
        with ThreadPoolExecutor() as closers:  # each waits seconds for its receiver
            list(closers.map(InferenceSession.close, sessions.values()))
    usual = np.quantile(times.pop("none"), [0.5, 0.99])
    for case, found in times.items():
        median, p99 = np.quantile(found, [0.5, 0.99]) / usual
        print(f"receiver {case}: median {median:.2f}x of {usual[0]:.3f} ms, p99 {p99:.2f}x")
    return True  # there is no target


PARTS = {"spans": spans, "scrape": scrape, "toll": lambda: toll(100) & toll(2000), "outage": outage}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    only = parser.parse_args().only
    print(machine())
    missed = [name for name in only or PARTS if not PARTS[name]()]
    raise SystemExit(f"missed the target: {', '.join(missed)}" if missed else 0)
