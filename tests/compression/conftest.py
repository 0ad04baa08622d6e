import pytest

from support import tiny
from support.compression import compressing_server


@pytest.fixture(scope="session")
def scorer_path(tmp_path_factory):
    """The scorer's short context makes scoring quick, and gives each prompt several windows."""
    config = tiny.BASE | {"max_position_embeddings": 512}
    return tiny.write_gguf(tmp_path_factory.mktemp("scorer") / "scorer.gguf", config)


@pytest.fixture(scope="module")
def _shared_server(tiny_model, scorer_path):
    with compressing_server(tiny_model, scorer_path) as server:
        yield server


@pytest.fixture
def pflash(_shared_server):
    """A scripted server with compression on, which a module's tests share."""
    _shared_server.model.says("It is XYZZY, I believe.")
    return _shared_server
