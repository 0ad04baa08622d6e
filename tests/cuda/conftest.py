import gc
from contextlib import closing

import pytest
from launch_counts import DRY_RTX_3090

from lucebox.loader import assembly, devices
from support.stepping import IS_EMULATED, device_for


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


@pytest.fixture
def unchecked(monkeypatch):
    """Spares a test of placement the self-check and the tuning of a wide model."""
    monkeypatch.setattr(devices, "self_check", lambda *_: None)
    monkeypatch.setattr(assembly, "tune", lambda *_: None)


@pytest.fixture
def dry_gpu(gpu, monkeypatch):
    """Returns an emulated RTX 3090 that holds full-size models, since it runs no kernel."""
    if not IS_EMULATED:
        pytest.skip("only an emulated GPU makes a dry run")
    for name, value in DRY_RTX_3090.items():
        monkeypatch.setenv(name, value)
    with closing(device_for(gpu)) as device:
        yield device
