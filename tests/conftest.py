import os

import pytest
from hypothesis import settings

from lucebox.checkpoint.locate import locate
from lucebox.engine import kernel_sets
from lucebox.errors import CheckpointError
from support import serving, tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """Tests neither read the user's settings nor write to their home."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("LUCEBOX_", "DFLASH_")) and name != "LUCEBOX_ENGINE_LIBRARY":
                patch.delenv(name)
        patch.setenv("LUCEBOX_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(params=kernel_sets())
def kernels(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_safetensors(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def smollm2():
    try:
        return locate("HuggingFaceTB/SmolLM2-135M-Instruct").path
    except CheckpointError as error:
        if os.getenv("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def server(tiny_model):
    """The real server around a model that says what `server.model.says` tells it to."""
    with serving.scripted(tiny_model) as running:
        yield running
