"""Programs and files from outside the project, which a user may not have."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def missing(reason):
    """Skip for a user; fail under CI, which installs everything."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name, package):
    return shutil.which(name) or missing(f"needs {name}: apt-get install {package}")


def beside_checkout(relative):
    """A file that is never part of the project, so that its absence always skips."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs {relative}, which is not distributed with layertap")
    return path


def layertap(*arguments, **options):
    """Run the real command line to its end."""
    command = [sys.executable, "-m", "layertap", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(condition, seconds=60):
    """The first true value of `condition()`. The limit guards against a hang; it times nothing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value
