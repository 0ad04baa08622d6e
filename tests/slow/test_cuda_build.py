"""These tests make the build of a GPU's first start, for a GPU that is only described."""

import ctypes
import os
import shutil

import pytest

from lucebox.engine.cuda import library_for
from lucebox.engine.gpus import Driver, GpuInfo, GpuInventory
from lucebox.engine.nvcc import find_compilers
from lucebox.errors import EngineError
from support.foreign import ROOT, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("sm", [89, 990], ids=["known", "newer than the compiler"])
def test_the_library_is_built_once_for_the_gpu_that_is_there(tmp_path, capsys, sm):
    if not find_compilers():
        pytest.skip("needs nvcc")
    gpus = GpuInventory([GpuInfo(name="old", sm=61), GpuInfo(name="new", sm=sm)], Driver())
    cache = tmp_path / "my cache"
    cache.mkdir()
    (cache / f"sm_{sm}-outdated.so").touch()
    library = library_for(gpus, 1, cache)
    assert ctypes.CDLL(library).lb_cuda_entry and list(cache.iterdir()) == [library]
    assert "Building" in capsys.readouterr().err
    assert library_for(gpus, 1, cache) == library and not capsys.readouterr().err
    with pytest.raises(EngineError, match="sm_61 is older than Turing"):
        library_for(gpus, 0, cache)


def test_no_kernel_spills_on_the_other_gpus(tmp_path):
    """`make cuda-check` has sm_86."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    options = "STRICT=1", "ARCHS=75 90 120", f"OUT={tmp_path}"
    run("make", "-j", os.cpu_count(), "-f", ROOT / "engine_c/cuda/Makefile", *options, "library")
    assert (tmp_path / "liblucebox_cuda.so").exists()
