import pytest

from tests.support.opencl import Checker


@pytest.fixture(scope="session")
def checker_with():
    """Gives the one checker that has an option switched on, or with None the defaults."""
    made = {}

    def get(option):
        if option not in made:
            made[option] = Checker(**({option: True} if option else {}))
        return made[option]

    yield get
    for checker in made.values():
        checker.runtime.close()


@pytest.fixture(scope="session")
def gpu(checker_with):
    return checker_with(None)
