"""What a process says of who it is and how it is set up."""

import os
import subprocess
import sys
from importlib import metadata

import pytest

from layertap.pipe import ProfilingService
from layertap.pipe.service import identity
from layertap.runtime import CreationOptions, Runtime
from layertap.runtime.configuration import settings_of


@pytest.mark.parametrize(
    ("name", "attributes", "service", "resource"),
    [
        ("", "", "", ()),
        (" shop ", "service.name=other,pod=a%2Cb=c", "shop", (("pod", "a,b=c"),)),
        ("", " service.name = shop ,, broken,=x,team=", "shop", (("team", ""),)),
    ],
)
def test_the_application_names_itself(monkeypatch, name, attributes, service, resource):
    monkeypatch.setenv("OTEL_SERVICE_NAME", name)
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", attributes)
    process = ProfilingService().process
    assert (process.service, process.resource) == (service, resource)


def test_what_it_says_is_bounded(monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "x" * 1000)
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", ",".join(f"{i}={i:0>300}" for i in range(99)))
    process = ProfilingService(settings={str(i): "y" * 1000 for i in range(99)}).process
    assert (len(process.service), len(process.resource), len(process.settings)) == (255, 64, 64)
    assert max(len(value) for _, value in process.resource + process.settings) == 255


def test_affinity_and_quota_are_among_the_settings(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 5, 8, 9})
    monkeypatch.setattr(identity, "cpu_quota", lambda: 1.5)
    settings = ProfilingService(settings={"threads": 3}).process.settings
    assert settings == (("affinity", "0-2,5,8-9"), ("quota", "1.5"), ("threads", "3"))


FORKING = """
import os, sys
from layertap.pipe import ProfilingService
services = [ProfilingService().start() for _ in range(2)]
if child := os.fork():
    os.waitpid(child, 0)
print(*(each.process.instance for each in (*services, ProfilingService())))
assert not any(name.startswith("opentelemetry") for name in sys.modules)
"""


def test_services_share_an_instance_and_a_forked_child_has_its_own():
    output = subprocess.check_output([sys.executable, "-c", FORKING], text=True, timeout=60)
    (child,), (parent,) = (set(line.split()) for line in output.splitlines())
    assert child != parent


def test_a_runtime_gives_its_threads_and_libraries():
    with Runtime(CreationOptions(threads=3)) as runtime:
        process = runtime.profiling_service.process
    assert dict(process.settings)["threads"] == "3"
    assert dict(process.versions)["numba"] == metadata.version("numba")


def test_backend_options_read_the_same_in_every_run_and_hide_secrets():
    given = {"fast": True, "pool": object(), "remote": {"api_key": "abc", "ports": [1, 2]}}
    assert settings_of(CreationOptions(threads=1, backend_options={"Npu": given})) == {
        "threads": "1",
        "npu.fast": "True",
        "npu.pool": "object",
        "npu.remote.api_key": "(hidden)",
        "npu.remote.ports": "1, 2",
    }
