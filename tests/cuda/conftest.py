import gc

import pytest

from support.stepping import IS_EMULATED


@pytest.fixture(autouse=True)
def gpu(pytestconfig):
    return pytestconfig.getoption("--gpu") or pytest.skip("run by make cuda-check or gpu-check")


@pytest.fixture
def emulator(monkeypatch):
    """Returns a function that sets the emulator's variables."""
    if not IS_EMULATED:
        pytest.skip("only an emulated GPU fails when it is told to")
    gc.collect()  # what earlier tests left unclosed would count against the GPU's memory
    return lambda name, value: monkeypatch.setenv(f"EMULATED_GPU_{name}", str(value))
