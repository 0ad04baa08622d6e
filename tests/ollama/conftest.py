import ollama
import pytest

from support import several


@pytest.fixture(scope="module")
def client(server):
    """Ollama's own client, before the scripted model."""
    with ollama.Client(server.url) as connected:
        yield connected


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    return several.write_models(tmp_path_factory.mktemp("several"))


@pytest.fixture(scope="module")
def fleet(tiny_models):
    """A daemon with several tiny models that really compute."""
    with several.serving(tiny_models) as running, ollama.Client(running.url) as running.ollama:
        yield running
