"""The OTEL_* variables. Nothing here connects."""

import pytest

from layertap.errors import ConfigurationError
from layertap.exporters.otel.settings import destination, enabled


@pytest.fixture
def otlp(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)

    return set_variables


@pytest.mark.parametrize(
    ("variables", "argument", "url"),
    [
        ({}, None, "http://localhost:4318/v1/metrics"),
        ({"ENDPOINT": "", "PROTOCOL": "GRPC"}, None, "http://localhost:4317"),
        ({"ENDPOINT": " http://a/b/ "}, None, "http://a/b/v1/metrics"),
        ({"ENDPOINT": "http://a", "METRICS_ENDPOINT": "http://b/x"}, None, "http://b/x"),
        ({"METRICS_ENDPOINT": "http://b/x"}, "https://c?k=v", "https://c/v1/metrics?k=v"),
        ({}, "http://c/v1/traces", "http://c/v1/metrics"),
        ({"ENDPOINT": "http://c/v1/traces"}, None, "http://c/v1/traces/v1/metrics"),
        ({"METRICS_PROTOCOL": "grpc"}, "c:4317", "https://c:4317"),
        ({"PROTOCOL": "grpc", "INSECURE": "True"}, "c:4317", "http://c:4317"),
    ],
)
def test_the_endpoint(otlp, variables, argument, url):
    otlp(**variables)
    assert destination("metrics", argument, None).url == url


@pytest.mark.parametrize(("text", "seconds"), [("2500", 2.5), ("5", 5), ("soon", 10), ("-1", 10)])
def test_the_timeout_in_the_specifications_unit_or_the_python_sdks(otlp, text, seconds):
    otlp(TIMEOUT=text)
    assert destination("traces", None, None).timeout_s == seconds


def test_an_unknown_choice_is_logged_and_ignored(otlp, caplog):
    otlp(COMPRESSION="zip")
    assert not destination("traces", None, None).gzip
    assert "OTEL_EXPORTER_OTLP_COMPRESSION=zip" in caplog.text


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ENDPOINT": "host:4318"}, "host:4318.* not an OTLP URL"),
        ({"ENDPOINT": "http://host:port"}, "not an OTLP URL"),
        ({"CERTIFICATE": "absent.pem"}, "absent.pem"),
        ({"CLIENT_CERTIFICATE": __file__}, "test_settings.py"),
        ({"CLIENT_KEY": "client.key"}, "CLIENT_KEY is set, but no client certificate"),
        ({"HEADERS": "key=a%0D%0Ab"}, "HEADERS: 'key'"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(otlp, variables, message):
    otlp(**variables)
    with pytest.raises(ConfigurationError, match=message):
        destination("traces", None, None)


def test_signals_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console, otlp")
    assert (enabled("traces"), enabled("metrics")) == (True, False)
    monkeypatch.setenv("OTEL_SDK_DISABLED", "TRUE")
    assert not enabled("traces")


@pytest.mark.parametrize(("value", "logged"), [("otpl", True), ("otlp_proto_http", False)])
def test_only_a_known_exporter_turns_ours_off(monkeypatch, caplog, value, logged):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", value)
    assert enabled("traces")
    assert (value in caplog.text) == logged


def test_a_signals_senseless_setting_gives_way_to_the_general_one(otlp):
    otlp(PROTOCOL="grpc", TIMEOUT="500", COMPRESSION="gzip")
    otlp(TRACES_PROTOCOL="pigeon", TRACES_TIMEOUT="soon", TRACES_COMPRESSION="zip")
    found = destination("traces", None, None)
    assert (found.protocol, found.timeout_s, found.gzip) == ("grpc", 0.5, True)


@pytest.mark.parametrize(
    ("endpoint", "insecure", "target", "secure"),
    [
        ("http://c", "", "c:80", False),
        ("https://[::1]/", "true", "[::1]:443", True),
        ("dns:4317", "", "dns:4317", True),
        ("dns:///c:4317", "", "dns:///c:4317", True),
        ("unix:/run/c.sock", "true", "unix:/run/c.sock", False),
    ],
)
def test_grpcs_target(otlp, endpoint, insecure, target, secure):
    otlp(INSECURE=insecure)
    found = destination("traces", endpoint, "grpc")
    assert (found.target, found.secure) == (target, secure)
