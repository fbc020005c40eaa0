"""Services, collectors and profilers that are closed when the test ends."""

from contextlib import ExitStack

import pytest

from layertap.pipe import Collector, ProfilingOptions, ProfilingService
from tests.support.pipe import Kept, Profiler


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def address(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "s"


@pytest.fixture
def kept():
    return Kept()


@pytest.fixture
def start(stack):
    """Starts a service with Arm NN's counters."""

    def start(reporter=None, **options):
        service = ProfilingService(ProfilingOptions(**options), reporter=reporter)
        service._register_armnn_counters()
        return stack.enter_context(service)

    return start


@pytest.fixture
def collector(stack, address, kept):
    return stack.enter_context(Collector(address, [kept]))


@pytest.fixture
def profiler(address, stack):
    profiler = Profiler(address)
    yield profiler
    profiler.close()
