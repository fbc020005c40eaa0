import pytest

from layertap.runtime import NetworkProperties, Runtime, optimize
from tests.support.networks import small_network


@pytest.fixture
def runtime():
    with Runtime() as made:
        yield made


@pytest.fixture
def load(runtime):
    def load(graph=None, backends=("CpuAcc", "CpuRef"), **properties):
        optimized = optimize(graph or small_network(), backends, runtime.device_spec)
        return runtime.load_network(optimized, NetworkProperties(**properties))

    return load
