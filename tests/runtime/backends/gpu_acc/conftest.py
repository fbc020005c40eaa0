import pytest

from tests.support.opencl import Checker


@pytest.fixture(scope="session")
def gpu():
    checker = Checker()
    yield checker
    checker.runtime.close()
