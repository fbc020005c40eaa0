"""Device time: true, on the host's clock, sampled, and in every exporter."""

from unittest import mock

import numpy as np
import pytest

from layertap.exporters import OtlpExporter, PerfettoExporter, PrometheusExporter
from layertap.pipe import ProfilingOptions
from layertap.runtime.backends.gpu_acc.commands import on_host_clock
from tests.support.opencl import Net, dense_net, gpu_session, need_device, reporting
from tests.support.otlp import Receiver, attributes
from tests.support.outside import free_port
from tests.support.perfetto import engine
from tests.support.prometheus import scrape


def test_rows_are_kernel_times_that_lie_inside_their_inference():
    net = Net()
    heavy = net.add_layer("MatMul", net.random(768, 768), net.weights(768, 768), name="heavy")
    corner = net.add_layer("Slice", heavy, np.array([0]), np.array([1]), name="view")
    net.giving(net.add_layer("Neg", corner, name="light"))
    with gpu_session(net) as session:
        capture = session.profiler.capture(5)
        for _ in range(5):
            session.run(None, net.feed)
        batches = capture.inferences(60)
    rows = batches[0].plan.workloads
    assert [row.layer.op for row in rows] == ["Input", "MatMul", "Slice", "Neg", "Output"]
    assert {row.device for row in rows} == {need_device().name}
    for runs in batches:
        ends = runs.layer_start_ns + runs.layer_ns
        assert (runs.start_ns <= runs.layer_start_ns[:, 0]).all()
        assert (ends[:, :-1] <= runs.layer_start_ns[:, 1:]).all()
        assert (ends[:, -1] <= runs.end_ns).all()
    _, heavy_ns, view_ns, light_ns, _ = np.concatenate([x.layer_ns for x in batches]).min(axis=0)
    # Enqueueing costs both kernels the same.
    assert heavy_ns > 3 * light_ns > view_ns == 0


@pytest.mark.parametrize(
    ("times", "starts"),
    [
        ([[5000, 5010, 5020], [5001, 5030, 5050]], [110, 130]),
        ([[4000, 5010, 5020], [4001, 5030, 5050]], [160, 180]),  # queued too early to be true
        ([[9000, 5010, 5020], [9001, 5030, 5050]], [100, 120]),  # and too late
    ],
)
def test_device_times_move_between_two_readings_of_the_hosts_clock(times, starts):
    start_ns, end_ns = on_host_clock(np.array(times), 100, 200)
    assert (start_ns.tolist(), (end_ns - start_ns).tolist()) == (starts, [10, 20])


def test_sampling_keeps_the_counts():
    net = dense_net()
    with gpu_session(net, sample_every=10) as session:
        for _ in range(200):
            session.run(None, net.feed)
        statistics = session.profiler.statistics()
    dense = next(row for row in statistics.layers if row.name == "dense")
    assert statistics.inferences == dense.count == 200
    assert 20 <= dense.measured < 30
    assert dense.total_ns > 100 * dense.p50_ns > 0


def test_device_rows_and_counters_reach_every_exporter(tmp_path):
    net, port, trace = dense_net(), free_port(), tmp_path / "trace"
    with Receiver() as receiver:
        sinks = [
            PrometheusExporter(f"127.0.0.1:{port}"),
            OtlpExporter(receiver.url, sample_ratio=1),
            PerfettoExporter(trace),
        ]
        with gpu_session(net, ProfilingOptions(sinks=sinks), sample_every=1) as session:
            for _ in range(3):
                session.run(None, net.feed)
            total_ns = {row.name: row.total_ns for row in session.profiler.statistics().layers}
            samples = scrape(f"http://127.0.0.1:{port}")
            launches = session.runtime.device_spec.backend("GpuAcc").context.totals.launches
        spans = [span for span in receiver.spans() if span.name == "dense"]
    seconds = samples.total("layer_duration_seconds_sum", layer="dense", backend="GpuAcc")
    assert seconds == pytest.approx(total_ns["dense"] / 1e9)
    counters = {
        x.labels["counter"]: x.value for x in samples if x.labels.get("category") == "GpuAcc"
    }
    assert counters.pop("Device memory") > 40 * 36 * 4
    moved = {"Bytes to device": 3 * 24 * 40 * 4, "Bytes from device": 3 * 24 * 36 * 4}
    assert counters == {"Kernel launches": launches, **moved}
    assert [attributes(span)["layertap.device"] for span in spans] == [need_device().name] * 3
    with engine(trace) as query:
        assert query("select sum(dur) from slice where name = 'dense'") == [(total_ns["dense"],)]


def facts_of_an_inference():
    net = dense_net()
    with gpu_session(net) as session:
        session.run(None, net.feed)
        return {name: fact.value for name, fact in session.profiler.statistics().facts.items()}


def test_an_nvidia_cards_clock_and_throttling_are_facts():
    hot_card = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByPciBusId": {"0:1:0.0": "card"}.__getitem__,
        "nvmlDeviceGetCurrentClocksEventReasons": lambda _: 0x20,
        "nvmlDeviceGetMemoryInfo": lambda _: mock.Mock(free=5 << 30),
        "nvmlDeviceGetClockInfo": lambda *_: 1200,
    }
    with reporting(nvidia_pci_address="0:1:0.0"), mock.patch.multiple("pynvml", **hot_card):
        found = facts_of_an_inference()
    assert (found["gpu_clock_hz"], found["gpu_free_memory_bytes"]) == (1.2e9, 5 << 30)
    assert (found["gpu_thermal_throttled"], found["gpu_power_throttled"]) == (1, 0)


def test_a_card_that_nvml_does_not_know_has_only_its_memory():
    with reporting(nvidia_pci_address="ffff:ff:1f.0"):
        found = facts_of_an_inference()
    assert found["gpu_memory_bytes"] > 40 * 36 * 4 and "gpu_clock_hz" not in found
