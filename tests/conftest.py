import os

import pytest
from hypothesis import settings

from lucebox.checkpoint.locate import locate
from lucebox.engine import kernel_sets
from lucebox.errors import CheckpointError
from support import serving, tiny
from support.host import HAS_GPU, Host, use_hub_cache
from support.scheduling import Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", help="run the engine on this device, such as cuda:0, and not the CPU")


def pytest_generate_tests(metafunc):
    if "kernels" in metafunc.fixturenames:
        gpu = metafunc.config.getoption("--gpu")
        metafunc.parametrize("kernels", [gpu] if gpu else kernel_sets())


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory, pytestconfig):
    """Tests leave alone the user's settings, home, models, GPU, systemd and Docker."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("LUCEBOX_", "DFLASH_")) and not name.endswith("_LIBRARY"):
                patch.delenv(name)
        patch.setenv("LUCEBOX_HOME", str(tmp_path_factory.mktemp("home")))
        # A daemon serves whatever these two folders hold. Only tokenizers go to the second.
        patch.setenv("LUCEBOX_MODELS", str(tmp_path_factory.mktemp("no models")))
        use_hub_cache(pytestconfig.cache.mkdir("tokenizers"), patch)
        if gpu := pytestconfig.getoption("--gpu"):
            patch.setenv("LUCEBOX_DEVICE", gpu)
        else:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.delenv("LUCEBOX_CUDA_LIBRARY", raising=False)
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        patch.delenv("NOTIFY_SOCKET", raising=False)
        Host(tmp_path_factory.mktemp("host"), patch)
        yield


@pytest.fixture(scope="session")
def models(pytestconfig):
    """Downloads are kept between runs."""
    return pytestconfig.cache.mkdir("models")


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine of the test's own, with spaces in its paths."""
    monkeypatch.setenv("LUCEBOX_HOME", str(tmp_path / "my home"))
    monkeypatch.setenv("LUCEBOX_MODELS", str(tmp_path / "my models"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "my config"))
    return Host(tmp_path, monkeypatch)


@pytest.fixture
def no_driver(monkeypatch):
    """For tests that describe GPUs of their own, which a real driver would contradict."""
    if HAS_GPU:
        pytest.skip("this machine has a real GPU")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_safetensors(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def rig(tiny_model):
    """Starts model instances, and checks at the end that they have leaked no page or slot."""
    started = []

    def start(path=tiny_model, **options):
        started.append(Rig(path, **options))
        return started[-1]

    yield start
    for each in started:
        each.close()


@pytest.fixture(scope="session")
def smollm2(models):
    try:
        return locate("HuggingFaceTB/SmolLM2-135M-Instruct", models).fetch()
    except CheckpointError as error:
        if os.getenv("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def server(tiny_model):
    """The real server around a model that says what `server.model.says` tells it to."""
    with serving.scripted(tiny_model) as running:
        yield running
