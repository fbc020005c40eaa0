"""An argument of the wrong type is named, before anything starts."""

import pytest

from layertap.errors import ConfigurationError
from layertap.pipe import Collector, ProfilingOptions, ProfilingService
from tests.support.pipe import Kept

BOTH = [
    ("sinks", Kept(), "sinks must be a list"),
    ("sinks", [Kept], "a sink must be an object with write"),
    ("sinks", [print], "a sink must be"),
    ("record", True, "record must be a path"),
    ("insecure", "false", "insecure must be True or False, not 'false'"),
    ("allow_users", None, "allow_users must be a list"),
    ("allow_users", True, "allow_users must be a list"),
    ("tls", True, "tls must be a Tls"),
]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        *BOTH,
        ("enabled", "false", "enabled must be True or False"),
        ("ring_bytes", "16M", "ring_bytes must be a positive, finite number, not '16M'"),
        ("ring_bytes", 0, "ring_bytes must be a positive"),
        ("ring_bytes", float("inf"), "ring_bytes must be a positive"),
        ("address", 9000, "an address must be .* not 9000"),
        ("address", ("localhost", 9000), "an address must be .*host:port"),
    ],
)
def test_a_wrong_option_of_a_service(name, value, message):
    with pytest.raises(ConfigurationError, match=message):
        ProfilingService(ProfilingOptions(**{name: value}))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [*BOTH, ("record_bytes", "1GB", "record_bytes must be"), ("max_clients", 0, "max_clients")],
)
def test_a_wrong_option_of_a_collector(address, name, value, message):
    with pytest.raises(ConfigurationError, match=message):
        Collector(address, **{name: value})


def test_what_is_not_a_sink_cannot_be_added_later(start):
    with pytest.raises(ConfigurationError, match="a sink must be"):
        start().add_sink(print)
