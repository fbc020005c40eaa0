import pytest


@pytest.fixture(autouse=True, scope="session")
def proof_cache(tmp_path_factory):
    """Each proof really runs, once, and the user's verdicts are neither read nor written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAYERTAP_PROOFS", str(tmp_path_factory.mktemp("proofs")))
        yield
