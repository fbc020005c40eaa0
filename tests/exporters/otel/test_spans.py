"""Which spans are made and what they say, by direct OTLP and through an application's provider."""

import random
import weakref
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from layertap.errors import ConfigurationError
from layertap.exporters import Metrics, OtlpExporter, TracerExporter
from layertap.exporters.metrics import catalogue, totals_of
from layertap.exporters.prometheus.exposition import Exposition
from layertap.pipe.model import ClockAnchor, Fact, Fallback
from layertap.pipe.model.facts import SAMPLED, size_fact
from layertap.pipe.trace_ids import trace_ids
from tests.support.batches import (
    ANCHOR,
    AWKWARD_NAMES,
    batch,
    inferences,
    looping,
    plan,
    process,
    symbolic_plan,
    whole_calls,
)
from tests.support.otlp import Receiver, Request, attributes
from tests.support.prometheus import Samples


def through_otlp(batches, **options):
    with Receiver() as receiver:
        with closing(OtlpExporter(receiver.url, signals=["traces"], **options)) as exporter:
            for each in batches:
                exporter.write(each)
        return receiver


def through_provider(batches, sampler=sampling.DEFAULT_ON, **options):
    provider, memory = TracerProvider(sampler), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(memory))
    exporter = TracerExporter(provider, **options)
    for each in batches:
        exporter.write(each)
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    with Receiver() as receiver:
        body = encode_spans(memory.get_finished_spans()).SerializeToString()
        receiver.requests.append(Request("/v1/traces", {}, body, True))
        return receiver


@pytest.fixture(params=[through_otlp, through_provider])
def export(request):
    return request.param


def reasons(receiver):
    found = map(attributes, receiver.inferences())
    return {each["layertap.sequence"]: each["layertap.sampled_for"] for each in found}


def test_a_long_trace_is_capped_and_the_rest_is_summarised_and_counted(export):
    model, metrics = plan([f"/encoder/layer.{i}/attention/MatMul" for i in range(59)]), Metrics()
    under = dict.fromkeys(range(199), (7, 8, 1)) | {199: (9, 10, 1)}
    first = inferences(model, 10, 200, parents=under)
    later = inferences(model, 10, 200, first=200, start_ns=10**10, parents=under, errors={5: "Bad"})
    unlimited = {"max_spans_per_second": 1e9} if export is through_provider else {}
    got = export([batch(first), batch(later)], metrics=metrics, **unlimited)
    long = [span for span in got.spans() if span.trace_id == (7).to_bytes(16)]
    assert len(long) == 67 * 60 + 1 + 2 and sum(span.ByteSize() for span in long) < 2e6
    assert len(got.spans()) - len(long) == 2 * 60 and reasons(got)[205] == "error"
    one, two = (x for x in long if attributes(x).get("layertap.sampled_for") == "summary")
    assert [attributes(x)["layertap.summary_inferences"] for x in (one, two)] == [132, 198]
    assert attributes(one)["layertap.summary_total_ns"] == 132 * 590
    assert (
        one.end_time_unix_nano - one.start_time_unix_nano == first.end_ns[198] - first.start_ns[67]
    )
    assert one.parent_span_id == (8).to_bytes(8)
    assert (
        Samples.parse(Exposition(totals_of(metrics)).scrape("")[1]).total("otel_capped_spans_total")
        == 330 * 60
    )


def test_an_inference_has_a_child_for_each_layer_with_true_times(export):
    rows = {AWKWARD_NAMES[1]: {"device": "gpu", "fallbacks": (Fallback("Npu", "too big"),)}}
    runs = inferences(plan(AWKWARD_NAMES, rows=rows), [10, 0, 30, 40, 50], 3, wait_ns=9)
    got = export([batch(runs)], sample_ratio=1)
    assert len({span.span_id for span in got.spans()}) == 18
    assert len({span.trace_id for span in got.spans()}) == 3
    for i, whole in enumerate(got.inferences()):
        assert (whole.name, whole.parent_span_id) == ("inference net", b"")
        assert whole.start_time_unix_nano == runs.start_ns[i] + ANCHOR.offset_ns
        assert whole.end_time_unix_nano == runs.end_ns[i] + ANCHOR.offset_ns
        assert attributes(whole)["layertap.wait_ns"] == 9
        assert attributes(whole)["layertap.input_shapes"] == "input=1x8"
        layers = got.children(whole)
        assert tuple(span.name for span in layers) == AWKWARD_NAMES
        assert {span.trace_id for span in layers} == {whole.trace_id}
        starts = [span.start_time_unix_nano - ANCHOR.offset_ns for span in layers]
        ends = [span.end_time_unix_nano - ANCHOR.offset_ns for span in layers]
        assert starts == runs.layer_start_ns[i].tolist()
        assert np.subtract(ends, starts).tolist() == [10, 0, 30, 40, 50]
    assert attributes(layers[1]) == {
        "layertap.network": "net",
        "layertap.layer": "two\nlines",
        "layertap.op": "Conv",
        "layertap.backend": "CpuAcc",
        "layertap.device": "gpu",
        "layertap.output_shapes": "1x8",
        "layertap.flops": 1000,
        "layertap.bytes": 100,
        "layertap.fallback": "Npu: too big",
    }


def test_first_slow_and_failed_inferences_are_kept_at_any_ratio(export):
    chain = plan()
    layer_ns = np.full((50, 3), 10**6)
    layer_ns[20] *= 3
    runs = inferences(chain, layer_ns, errors={30: "ExecutionError"})
    runs.layer_start_ns[30, 0], runs.layer_ns[30, 0] = runs.start_ns[30], 5  # it got this far
    all_slow = inferences(chain, 5 * 10**6, 2, first=50, start_ns=10**10)
    got = export([batch(runs), batch(all_slow)], sample_ratio=0)
    assert reasons(got) == {0: "first", 20: "slow", 30: "error", 50: "slow", 51: "slow"}
    assert [len(got.children(span)) for span in got.inferences()] == [3, 3, 1, 3, 3]
    assert [span.status.code for span in got.inferences()] == [0, 0, 2, 0, 0]
    assert attributes(got.inferences()[2])["error.type"] == "ExecutionError"


def test_a_threshold_replaces_the_median_and_counts_the_wait(export):
    runs = inferences(plan(), [[1, 1, 1], [1, 1, 1], [400, 400, 400]], wait_ns=[0, 1000, 0])
    got = export([batch(runs)], sample_ratio=0, slow_seconds=1e-6)
    assert reasons(got) == {0: "first", 1: "slow", 2: "slow"}


def test_the_callers_decision_is_followed_both_ways(export):
    parents = {0: (0xA, 1, 0), 1: (0xB, 2, 0), 3: (0xC, 3, 1)}
    runs = inferences(plan(), 10, 5, parents=parents, errors={1: "Oops"})
    assert list(reasons(export([batch(runs)], sample_ratio=1))) == [2, 3, 4]
    got = export([batch(runs)], sample_ratio=0)
    assert reasons(got) == {2: "first", 3: "parent"}
    child = got.inferences()[1]
    assert (child.trace_id, child.parent_span_id) == ((0xC).to_bytes(16), (3).to_bytes(8))
    assert {span.trace_id for span in got.children(child)} == {child.trace_id}


def test_an_untimed_inference_has_no_invented_layers(export):
    got = export([batch(inferences(plan(), 10, 2, untimed=[1]))], sample_ratio=1)
    assert [len(got.children(span)) for span in got.inferences()] == [3, 0]


def test_wall_times_follow_the_latest_anchor_over_days_of_drift(export):
    chain, day = plan(), 86_400 * 10**9
    anchors = [ClockAnchor(n * day, ANCHOR.unix_ns + n * (day + 4 * 10**9)) for n in range(4)]
    batches = [batch(inferences(chain, 10, start_ns=a.stamp_ns + 5), anchor=a) for a in anchors]
    starts = [span.start_time_unix_nano for span in export(batches, sample_ratio=1).inferences()]
    assert starts == [anchor.unix_ns + 5 for anchor in anchors]


def test_exemplars_name_spans_that_were_exported(export):
    metrics = Metrics()
    got = export([batch(inferences(plan(), 1000, 20))], sample_ratio=0, metrics=metrics)
    (reading,) = [each for each in totals_of(metrics).read() if each.family is catalogue.DURATION]
    (exemplar,), (span,) = reading.exemplars.values(), got.inferences()
    assert (exemplar.trace_id, exemplar.span_id) == (span.trace_id, span.span_id)
    assert (exemplar.seconds, exemplar.unix_ns) == (3e-6, span.end_time_unix_nano)


@pytest.mark.parametrize(
    ("sampler", "argument", "least", "most"),
    [
        ("", "0.5", 10, 80),
        ("jaeger_remote", "", 10, 80),
        ("parentbased_traceidratio", "0.25", 800, 1200),
        ("TraceIdRatio", "many", 4000, 4000),
        ("always_on", "", 4000, 4000),
        ("parentbased_always_off", "", 1, 1),
        ("always_off", "", 0, 0),
    ],
)
def test_the_sampler_variables(monkeypatch, sampler, argument, least, most):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", argument)
    runs = inferences(plan(["only"]), 10, 4000, parents={7: (1, 1, 1)})
    assert least <= len(through_otlp([batch(runs)]).inferences()) <= most


@pytest.mark.parametrize("options", [{"sample_ratio": 2}, {"slow_seconds": float("nan")}])
def test_senseless_sampling_is_refused(export, options):
    with pytest.raises(ConfigurationError):
        export([], **options)


def test_trace_ids_can_be_found_again_and_differ_between_workers_with_one_seed():
    runs, workers = inferences(plan(), 10, 3), [process(1), process(2)]
    found = []
    for worker in workers:
        random.seed(0)
        got = through_otlp([batch(runs, process=worker)], sample_ratio=1)
        found += [span.trace_id for span in got.inferences()]
    assert found == [row.tobytes() for worker in workers for row in trace_ids(worker, runs)]
    assert len(set(found)) == 6


def test_two_exporters_sample_the_same_inferences():
    news = [batch(inferences(plan(), 10, 100))]
    direct = reasons(through_otlp(news, sample_ratio=0.5))
    assert direct == reasons(through_provider(news, sample_ratio=0.5))
    assert 20 < len(direct) < 80


def test_flags_are_the_callers_and_do_not_say_where_its_span_was():
    got = through_otlp([batch(inferences(plan(), 10, 2, parents={1: (1, 2, 3)}))])
    assert [span.flags for span in got.inferences()] == [0x101, 0x003]
    layers = [{span.flags for span in got.children(whole)} for whole in got.inferences()]
    assert layers == [{0x101}, {0x103}]


def test_the_resource_is_the_process_that_ran(monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=a%20b")
    news = [batch(inferences(plan(), 10), process=replace(process(5), name="app"))]
    resource = attributes(through_otlp(news).resource_spans()[0].resource)
    assert (resource["service.name"], resource["process.pid"]) == ("app", 5)
    assert resource["team"] == "a b"
    monkeypatch.setenv("OTEL_SERVICE_NAME", "chosen")
    assert attributes(through_otlp(news).resource_spans()[0].resource)["service.name"] == "chosen"


def test_an_inference_too_large_for_one_request_is_split(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "60000")
    names = [f"{i:0>400}" for i in range(5000)]
    got = through_otlp([batch(inferences(plan(names), 10))])
    assert [span.name for span in got.children(got.inferences()[0])] == names
    assert len(got.requests) > 1
    assert max(len(request.body) for request in got.requests) <= 3 << 20


def test_nothing_is_kept_of_plans_networks_and_processes_that_are_gone():
    exporter = TracerExporter(TracerProvider())
    for ending in "retired", "unloaded", "last":
        chain = plan()
        held = weakref.ref(name := type("Name", (str,), {})("x"))
        chain = replace(chain, input_shapes=((name, (1,)),))
        gone = {"retired": (chain,), "unloaded": (chain.network,), "last": True}[ending]
        exporter.write(batch(inferences(chain, 10), **{ending: gone}))
        del chain, name, gone
        assert held() is None


def test_the_providers_own_sampler_has_the_last_word():
    assert not through_provider([batch(inferences(plan(), 10))], sampling.ALWAYS_OFF).spans()


def test_the_provider_gets_a_bounded_rate_with_failures_first():
    metrics = Metrics()
    runs = inferences(plan(), 10, 100, errors={99: "Oops"})
    got = through_provider([batch(runs)], sample_ratio=1, max_spans_per_second=9, metrics=metrics)
    assert reasons(got) == {0: "first", 1: "ratio", 99: "error"}
    (lost,) = [
        each for each in totals_of(metrics).read() if each.family is catalogue.EXPORT_DROPPED
    ]
    assert (lost.labels, lost.values.sum()) == ([("traces", "rate_limit")], 97 * 4)


def intervals(got, parent):
    """The children's names, with their starts from the parent's and their lengths."""
    times = [(x.start_time_unix_nano, x.end_time_unix_nano, x.name) for x in got.children(parent)]
    return [(name, a - parent.start_time_unix_nano, b - a) for a, b, name in sorted(times)]


def test_the_parts_of_a_call_are_spans_around_its_layers(export):
    got = export([batch(whole_calls(2))], sample_ratio=1)
    assert len({span.span_id for span in got.spans()}) == 14
    for whole in got.inferences():
        assert intervals(got, whole) == [
            ("inputs", 0, 30), ("planning", 30, 50), ("x", 100, 100), ("resume", 200, 20),
            ("y", 225, 100), ("resume", 325, 60),
        ]  # fmt: skip
        assert [attributes(whole)[f"layertap.{x}_ns"] for x in ("resume", "other")] == [80, 40]
    assert {attributes(x).get("layertap.part") for x in got.spans() if x.name == "inputs"} == {
        "inputs"
    }


def test_any_fact_is_an_attribute_where_it_was_measured(export):
    facts = {Fact("tokens"): [2**40, -1], SAMPLED: [1, 0], Fact("network"): 5}
    got = export([batch(inferences(plan(), 10, 2, facts=facts))], sample_ratio=1)
    keys = "layertap.tokens", "layertap.sampled", "layertap.network"
    found = [list(map(attributes(span).get, keys)) for span in got.inferences()]
    assert found == [[2**40, 1, "net"], [None, 0, "net"]]


def test_shapes_and_costs_follow_from_each_inferences_sizes(export):
    runs = inferences(symbolic_plan(), 10, 4, facts={size_fact("n"): [3, 3, 1000, -1]})
    got = export([batch(runs)], sample_ratio=1)
    shapes = [attributes(whole)["layertap.input_shapes"] for whole in got.inferences()]
    assert shapes == ["input=3x8", "input=3x8", "input=1000x8", "input=-1x8"]
    keys = "layertap.output_shapes", "layertap.flops", "layertap.bytes"
    found = [list(map(attributes(got.children(x)[1]).get, keys)) for x in got.inferences()]
    assert found == [*[["3x8", 6000, 100]] * 2, ["1000x8", 2 * 10**6, 32004], ["-1x8", None, None]]


def test_a_long_input_is_slow_only_beside_others_of_its_length(export):
    lengths = np.array([8, 8, 8, 8, 8, 100, 100, 8, 100])
    layer_ns = (lengths * [1, 1, 1, 1, 1, 1, 1, 3, 3] * 10**5)[:, None]
    runs = inferences(symbolic_plan(["only"]), layer_ns, facts={size_fact("n"): lengths})
    assert reasons(export([batch(runs)], sample_ratio=0)) == {0: "first", 7: "slow", 8: "slow"}


def test_rows_nest_repeat_and_are_left_out_where_they_did_not_run(export):
    got = export([batch(looping())])
    (whole,) = got.inferences()
    assert intervals(got, whole) == [("loop", 0, 370), ("last", 370, 5)]
    loop = got.children(whole)[0]
    assert intervals(got, loop) == [("a", 10, 300), ("b", 310, 60)]
    found = [attributes(span) for span in (loop, *got.children(loop))]
    assert [x.get("layertap.calls") for x in found] == [None, 3, 3]
    assert [x["layertap.module"] for x in found] == ["m.loop", "m.a", "m.b"]


def test_an_application_that_names_itself_has_its_own_resource(monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "collector")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.version=9,node=n,pod=ours")
    pod = replace(process(1), service="shop", resource=(("pod", "a"),), instance="one")
    resource = attributes(
        through_otlp([batch(inferences(plan(), 10), process=pod)]).resource_spans()[0].resource
    )
    keys = "service.name", "service.instance.id", "pod", "node", "service.version"
    assert list(map(resource.get, keys)) == ["shop", "one", "a", "n", None]
