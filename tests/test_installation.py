"""What a user gets from a wheel or a git URL, outside the checkout, with no extras or OpenCL."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.outside import ROOT, missing, program

PACKAGES = ("analysis", "cli", "dashboards", "exporters", "pipe", "runtime", "taps")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def shipped_files():
    found = (path for name in PACKAGES for path in (ROOT / name).rglob("*") if path.is_file())
    return {path.relative_to(ROOT) for path in found if "__pycache__" not in path.parts}


def test_the_list_of_packages_is_the_tree():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent for path in shipped_files() if path.suffix == ".py"}
    assert set(listed) == {"layertap", *(".".join(("layertap", *x.parts)) for x in folders)}


@pytest.fixture
def uv():
    beside = shutil.which("uv", path=Path(sys.executable).parent)
    return beside or shutil.which("uv") or missing("needs uv, which `make test` installs")


@pytest.fixture
def source(tmp_path):
    """A copy, so that building leaves nothing in the checkout."""
    skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "layertap-demo*")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=skipped)


def from_a_wheel(uv, source):
    run(uv, "build", "--wheel", "--python", sys.executable, "--out-dir", source.parent, source)
    (wheel,) = source.parent.glob("*.whl")
    inside = {Path(name) for name in zipfile.ZipFile(wheel).namelist()}
    assert not [path for path in inside if "tests" in path.parts or "benchmarks" in path.parts]
    return wheel


def from_a_git_url(uv, source):
    git = (program("git", "git"), "-C", source, "-c", "user.name=x", "-c", "user.email=x@x.test")
    run(*git, "init"), run(*git, "add", "."), run(*git, "commit", "--no-gpg-sign", "-m", "All")
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("built", [from_a_wheel, from_a_git_url])
def test_the_demo_runs_from_an_installation(uv, source, tmp_path, built):
    home, venv = tmp_path / "home", tmp_path / "venv"
    home.mkdir()
    run(uv, "venv", "--python", sys.executable, venv)
    pins = ("--constraints", ROOT / "constraints.txt")
    run(uv, "pip", "install", "--python", venv, *pins, built(uv, source))
    shutil.rmtree(source)
    (installed,) = venv.glob("lib/python*/site-packages/layertap")
    assert [path for path in shipped_files() if not (installed / path).is_file()] == []

    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": home, "env": environment | {"OCL_ICD_VENDORS": str(home)}}
    assert "CpuAcc" in run(venv / "bin/layertap", "demo", "--iterations", 40, **options)
    assert "Chart.js" in (home / "layertap-demo/report.html").read_text()
    backends = json.loads(run(venv / "bin/layertap", "devices", "--json", **options))["backends"]
    assert [x["name"] for x in backends if x["available"]] == ["CpuAcc", "CpuRef"]
