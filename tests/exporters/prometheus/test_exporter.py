"""Our exposition, as promtool, prometheus_client and a real Prometheus read it."""

from contextlib import closing

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.openmetrics import exposition, parser

from layertap.errors import ConfigurationError
from layertap.exporters import PrometheusExporter
from layertap.exporters.prometheus.negotiation import negotiate
from layertap.pipe.model import Counter, CounterSample
from tests.support.batches import AWKWARD_NAMES, batch, inferences, plan
from tests.support.prometheus import Samples, check_metrics, get, scrape


@pytest.fixture
def registry():
    return CollectorRegistry(auto_describe=True)


@pytest.fixture
def exporter(registry):
    with closing(PrometheusExporter("127.0.0.1:0", registry=registry)) as exporter:
        parents = {0: (0xA, 0xB, 1), 1: (0xC, 0xD, 0)}
        runs = inferences(plan(AWKWARD_NAMES, AWKWARD_NAMES[0]), 1234, 3, parents=parents)
        huge = Counter(1, "c", "huge", absolute=True, multiplier=float("inf"))
        exporter.write(batch(runs, counters=(CounterSample(huge, 0, 1),)))
        yield exporter


def test_text_is_clean_and_equal_to_the_client_librarys(exporter, registry):
    body = get(f"{exporter.url}/metrics")
    check_metrics(body)
    assert Samples.parse(body) == Samples.parse(generate_latest(registry))
    layers = Samples.parse(body).named("layer_duration_seconds_count")
    assert tuple(sample.labels["layer"] for sample in layers) == AWKWARD_NAMES


def test_openmetrics_passes_the_strict_parser_with_an_exemplar_of_the_sampled_caller(
    exporter, registry
):
    def samples(body):
        families = parser.text_string_to_metric_families(body.decode())
        return [
            (sample.name, sample.labels, sample.value, sample.exemplar and sample.exemplar[:2])
            for family in families
            for sample in family.samples
        ]

    ours = samples(get(f"{exporter.url}/metrics", Accept="application/openmetrics-text"))
    assert ours == samples(exposition.generate_latest(registry))
    found = [(s[1]["le"], s[3]) for s in ours if s[3] and "duration" in s[0]]
    assert found == [("7e-06", ({"trace_id": f"{0xA:032x}", "span_id": f"{0xB:016x}"}, 6.17e-6))]


def test_a_series_that_appears_between_scrapes_is_served(exporter):
    assert scrape(exporter.url).total("inference_duration_seconds_count") == 3
    exporter.write(batch(inferences(plan(), 5, 4)))
    assert scrape(exporter.url).total("inference_duration_seconds_count", network="net") == 4


def test_a_registry_alone_opens_no_port_and_is_left_at_close(registry):
    with closing(PrometheusExporter(registry=registry)) as exporter:
        assert exporter.url is None
        assert registry.get_sample_value("layertap_processes") == 0
        with pytest.raises(ConfigurationError, match="registry"):
            PrometheusExporter(registry=registry)
    assert registry.get_sample_value("layertap_processes") is None


TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("", TEXT),
        ("*/*", TEXT),
        ("application/openmetrics-text;version=1.0.0;q=0.5,text/plain;q=0.4", OPENMETRICS),
        ("application/openmetrics-text; q=0.2, text/plain; version=0.0.4", TEXT),
        ("application/openmetrics-text;version=2.0.0,text/plain;q=0.1", TEXT),
        ("application/openmetrics-text;q=0", TEXT),
        ("application/openmetrics-text;q=high", TEXT),
        ("application/openmetrics-text;q=0.1,*/*", TEXT),
        ('application/openmetrics-text;version="1.0.0"', OPENMETRICS),
        ("application/openmetrics-text;version=0.0.1", OPENMETRICS.replace("1.0.0", "0.0.1")),
        ("text/plain;version=9,application/openmetrics-text;q=0.1", OPENMETRICS),
        ("text/plain;version=1.0.0", f"{TEXT.replace('0.0.4', '1.0.0')}; escaping=underscores"),
        ("application/openmetrics-text;escaping=allow-utf8", f"{OPENMETRICS}; escaping=allow-utf8"),
        ("application/openmetrics-text;escaping=dots", f"{OPENMETRICS}; escaping=underscores"),
    ],
)
def test_the_format_follows_the_accept_header(accept, expected):
    assert negotiate(accept) == expected


def test_metadata_is_in_the_order_that_openmetrics_asks_for(exporter):
    lines = get(f"{exporter.url}/metrics", Accept=OPENMETRICS).splitlines()
    assert [line.split()[1] for line in lines[:3]] == [b"TYPE", b"UNIT", b"HELP"]
