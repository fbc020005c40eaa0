"""Keeps a developer's own OpenTelemetry settings out of the tests."""

import os

import pytest


@pytest.fixture(autouse=True)
def no_otel_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OTEL_"):
            monkeypatch.delenv(name)
