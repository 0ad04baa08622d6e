from types import SimpleNamespace

import pytest

from support import tiny
from support.host import use_hub_cache


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    """Its header calls it Tiny Model."""
    return tiny.write_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture
def disk(host, monkeypatch):
    """A machine with no models."""
    places = SimpleNamespace(
        root=host.folder,
        models=host.models,
        config=host.config,
        cache=host.config.parent / "cache",
        ollama=host.folder / "ollama",
        hub=host.folder / "hub",
    )
    monkeypatch.setenv("OLLAMA_MODELS", str(places.ollama))
    use_hub_cache(places.hub, monkeypatch)
    places.config.parent.mkdir()
    return places
