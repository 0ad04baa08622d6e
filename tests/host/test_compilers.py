"""These tests choose an nvcc for the CUDA back end. The slow suite builds with real ones."""

import shutil
import sys
from importlib.metadata import distributions

import pytest

from lucebox.engine import nvcc
from lucebox.engine.cuda import library_for
from lucebox.engine.gpus import Driver, GpuInfo, GpuInventory
from lucebox.engine.nvcc import choose_compiler, find_compilers, needs_extra
from lucebox.errors import EngineError
from support.host import ROOT
from support.machines import NVCC_12, NVCC_13

OLD = Driver.of_version("550.54.14")
NEW = Driver.of_version("580.65.06")
NVCC_11 = NVCC_12._replace(version="11.5.119")
NO_GXX = NVCC_13._replace(failure="gcc: No such file or directory")


@pytest.fixture(autouse=True)
def _no_extra(monkeypatch):
    monkeypatch.setattr(nvcc, "_extra_path", lambda: None)


@pytest.mark.parametrize(
    ("compilers", "sm", "driver", "wanted", "architecture", "extra"),
    [
        ([NVCC_12, NVCC_13], 86, NEW, NVCC_12, 86, False),
        ([NVCC_13, NVCC_12], 86, OLD, NVCC_12, 86, False),
        ([NVCC_12, NVCC_13], 120, NEW, NVCC_13, 120, False),
        ([NO_GXX, NVCC_12], 89, NEW, NVCC_12, 89, False),
        ([NVCC_12], 120, NEW, NVCC_12, 90, True),
        ([NVCC_12], 120, Driver.of_version("570.86"), NVCC_12, 90, False),
    ],
)
def test_the_compiler_that_suits_the_gpu_and_driver_is_chosen(
    compilers, sm, driver, wanted, architecture, extra
):
    assert choose_compiler(compilers, sm, driver) is wanted
    assert wanted.architecture_for(sm) == architecture
    assert needs_extra(compilers, sm, driver) == extra


@pytest.mark.parametrize(
    ("compilers", "driver", "advice", "extra"),
    [
        ([], NEW, r"no nvcc .*lucebox.sh check.*\[cuda\]", True),
        ([], OLD, "no nvcc .*driver 580 or newer, .* CUDA 12 toolkit", False),
        ([NVCC_13], OLD, "13.0.88 is too new for the driver: install driver 580", False),
        ([NVCC_11], NEW, r"11.5.119 is older than CUDA 12.*\[cuda\]", True),
        ([NO_GXX], NEW, r"No such file.*install a g\+\+", True),
    ],
)
def test_refusals_say_what_to_get(compilers, driver, advice, extra):
    with pytest.raises(EngineError, match=advice):
        choose_compiler(compilers, 86, driver)
    assert needs_extra(compilers, 86, driver) == extra


def test_a_host_compiler_that_nvcc_refuses_is_detected(host):
    message = "host_config.h:132:2: error: #error -- unsupported GNU version!"
    host.has_nvcc("12.0.140", [86], f"echo '{message}' >&2; exit 1")
    assert find_compilers()[0][1:] == ("12.0.140", (86,), "unsupported GNU version!")


def test_the_library_is_built_again_by_another_compiler(host, tmp_path):
    gpus = GpuInventory([GpuInfo(name="RTX 5090", sm=120)], NEW)

    def built_with(version, architectures):
        host.has_nvcc(version, architectures)
        before = len(host.calls)
        library = library_for(gpus, 0, tmp_path / "cuda")
        assert list(library.parent.iterdir()) == [library]
        return [call for call in host.calls[before:] if "-gencode" in call]

    assert "arch=compute_90,code=compute_90" in built_with("12.0.140", [86, 90])[0]
    assert not built_with("12.0.140", [86, 90])
    assert "arch=compute_120,code=sm_120" in built_with("13.0.88", [90, 120])[0]


@pytest.mark.usefixtures("no_driver")
@pytest.mark.parametrize(
    ("driver", "has_nvcc", "argv", "installs"),
    [
        ("580.65", False, ["check"], True),
        ("580.65", False, ["serve", "--device=CPU"], False),
        ("580.65", False, ["chat"], False),
        ("580.65", True, ["serve"], False),
        ("550.54", False, ["configure"], False),
    ],
)
def test_the_launcher_installs_the_extra(host, tmp_path, driver, has_nvcc, argv, installs):
    """The checkout's pip only records its calls, and fails to install NVIDIA's packages."""
    host.has_gpus(f"RTX 3090, 8.6, 24576, 24000, {driver}")
    host.has_nvcc("13.0.88" if has_nvcc else "11.5.119", [86])
    if list(distributions(name="nvidia-cuda-nvcc")):
        pytest.skip("the extra is installed already")
    checkout = tmp_path / "my checkout"
    (checkout / ".venv/bin").mkdir(parents=True)
    for name in ("share", "engine_c", "pyproject.toml", "CMakeLists.txt"):
        (checkout / name).symlink_to(ROOT / name)
    python = f'[[ $2 == pip ]] || exec {sys.executable} "$@"; [[ $* != *"[cuda]" ]]'
    for name, script in (("python", python), ("lucebox", "")):
        host.has(name, script)
        (host.folder / "bin" / name).rename(checkout / ".venv/bin" / name)

    result = host.run(*argv, command=[shutil.copy(ROOT / "lucebox.sh", checkout)])
    assert (f"python -m pip install --editable {checkout}[cuda]" in host.calls) == installs
    assert ("warning: that failed" in result.stderr) == installs
    assert host.calls[-1] == " ".join(["lucebox", *argv])
