"""Real servers lose nothing to a graceful reload or stop, and a killed worker is noticed."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import pytest

from layertap.pipe import Collector
from tests.support.outside import ROOT, eventually
from tests.support.pipe import Kept

MODULE = "tests.production.served"
GUNICORN = "gunicorn --workers 2 --bind fd://{fd}"


@pytest.fixture
def kept():
    return Kept()


@pytest.fixture
def collector(tmp_path, kept):
    with Collector(tmp_path / "socket", [kept]) as collector:
        yield collector


@contextmanager
def started(command, folder, descriptors=(), **settings):
    settings |= {
        "LAYERTAP_ADDRESS": str(folder / "socket"),
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "HOME": str(folder),
    }
    with subprocess.Popen(
        [sys.executable, "-m", *command.split()],
        cwd=folder, env=os.environ | settings, pass_fds=descriptors, process_group=0,
    ) as process:  # fmt: skip
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def serving(command, folder, **settings):
    """The server, and a function that makes one request and returns the worker's pid."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def ask():
            connection = HTTPConnection(*listener.getsockname(), timeout=120)
            connection.request("GET", "/", headers={"Connection": "close"})
            with connection.getresponse() as response:
                return int(response.read())

        fd = listener.fileno()
        with started(command.format(fd=fd), folder, [fd], **settings) as process:
            yield process, ask


def stop(process, collector):
    process.terminate()
    process.wait(120)
    eventually(lambda: not collector.health().peers)


@pytest.mark.parametrize("worker", ["sync {}:wsgi", "uvicorn_worker.UvicornWorker {}:asgi"])
def test_gunicorn_reloads_and_stops(collector, kept, tmp_path, worker):
    command = f"{GUNICORN} --preload --worker-class {worker.format(MODULE)}"
    with serving(command, tmp_path, PRELOAD="1") as (process, ask):
        old = {ask() for _ in range(10)}
        process.send_signal(signal.SIGHUP)
        eventually(lambda: collector.health().accepted == 5 and collector.health().peers == 3)
        assert not old & {ask() for _ in range(10)}
        stop(process, collector)
    assert (kept.count, kept.dropped, collector.health().unfinished) == (20, {}, 0)


@pytest.mark.parametrize("workers", [1, 2])
def test_uvicorn_stops_with_its_usual_status(collector, kept, tmp_path, workers):
    command = f"uvicorn --fd {{fd}} --workers {workers} --lifespan off {MODULE}:asgi"
    command += " --timeout-worker-healthcheck 120"
    with serving(command, tmp_path) as (process, ask):
        for _ in range(20):
            ask()
        stop(process, collector)
    assert process.returncode == (-signal.SIGTERM if workers == 1 else 0)
    assert (kept.count, kept.dropped, collector.health().unfinished) == (20, {}, 0)


def test_celery_replaces_its_workers_and_stops(collector, kept, tmp_path, monkeypatch):
    from tests.production.served import task

    monkeypatch.chdir(tmp_path)
    (done := tmp_path / "done").touch()
    for _ in range(20):
        task.delay()
    options = "--pool prefork --concurrency 2 --max-tasks-per-child 7 --prefetch-multiplier 20"
    with started(f"celery --app {MODULE}:queue worker {options}", tmp_path) as process:
        eventually(lambda: len(done.read_text().split()) == 20, 120)
        stop(process, collector)
    assert len(set(done.read_text().split())) > 2
    assert (kept.count, kept.dropped, collector.health().unfinished) == (20, {}, 0)


def test_a_killed_worker_s_end_is_said_to_be_missing(collector, kept, tmp_path, caplog):
    with serving(f"{GUNICORN} --preload {MODULE}:wsgi", tmp_path) as (_, ask):
        worker = ask()
        eventually(lambda: kept.batches)
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: "went without its end" in caplog.text)
    assert f"(pid {worker})" in caplog.text and collector.health().unfinished == 1
