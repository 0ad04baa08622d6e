import threading

import pytest

from lucebox.server.fleet import loading
from support import several


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Tests must not change this models folder."""
    return several.write_models(tmp_path_factory.mktemp("several"))


@pytest.fixture
def gate(monkeypatch):
    """No model loads on demand until this is set."""
    opened = threading.Event()
    load_served = loading.load_served

    def load_when_open(*arguments):
        assert opened.wait(60)
        return load_served(*arguments)

    monkeypatch.setattr(loading, "load_served", load_when_open)
    yield opened
    opened.set()
