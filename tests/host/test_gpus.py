"""`check`, `configure` and `serve` share one list of GPUs, and one way to choose from it."""

import ctypes
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from lucebox import machine
from lucebox.engine.gpus import GIB, MIB, Driver, find_gpus
from lucebox.host.facts import probe
from lucebox.host.planner import choose
from lucebox.loader.devices import candidate_gpus
from lucebox.settings import load_settings
from support.host import ROOT
from support.serving import daemon

RTX_3060 = "NVIDIA GeForce RTX 3060, 8.6, 12288, 12000, 580.65.06"
RTX_4090 = "NVIDIA GeForce RTX 4090, 8.9, 24564, 24000, 580.65.06"
GTX_1080 = "NVIDIA GeForce GTX 1080, 6.1, 8192, 8000, 580.65.06"
GB10 = "NVIDIA GB10, 12.1, [N/A], [N/A], 580.95.05"
K80 = "Tesla K80, [N/A], [N/A], [N/A], 470.256.02"

pytestmark = pytest.mark.usefixtures("no_driver")


def test_nvidia_smi_is_read(host):
    host.has_gpus(RTX_3060, K80)
    gpus, driver = find_gpus()
    assert [(c.sm, c.gigabytes, c.free) for c in gpus] == [(86, 12, 12000 * MIB), (None,) * 3]
    assert driver == Driver("470.256.02", 11) and not any(gpu.unified for gpu in gpus)


@pytest.mark.parametrize(
    ("visible", "wanted"),
    [
        ("1", [89]),
        ("2, 0", [61, 86]),
        ("", []),
        ("-1", []),
        ("1,7,0", [89]),
        ("1,1", []),
        ("GPU-1", [89]),
        ("GPU-2-uuid,GPU-0", [61, 86]),
        ("GPU-", []),
    ],
)
def test_cuda_visible_devices_chooses_and_renumbers(host, monkeypatch, visible, wanted):
    host.has_gpus(RTX_3060, RTX_4090, GTX_1080)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.sm for gpu in find_gpus().gpus] == wanted


def test_all_commands_number_the_gpus_alike(host, monkeypatch, tiny_model):
    host.has_gpus(GTX_1080, RTX_4090)
    host.has_nvcc("13.0.88", [75, 89])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert "gpu 0         NVIDIA GeForce RTX 4090" in host.run("check").stdout
    host.run("configure")
    assert load_settings().device == "cuda:0"
    refusal = host.refusal("serve", tiny_model, "--device", "cuda:1", "--port", 0, lines=None)
    assert "there is no GPU 1: CUDA_VISIBLE_DEVICES" in refusal

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "older than Turing" in host.run("check", status=1).stdout
    with daemon(tiny_model, "--device", "auto") as server:
        assert "cannot use cuda:0: sm_61 is older than Turing" in server.log()


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        ([RTX_3060, RTX_4090], "cuda:1"),
        ([RTX_4090.replace("24000", "9000"), RTX_3060], "cuda:1"),
        ([RTX_4090, RTX_4090], "cuda:0"),
        ([GTX_1080, RTX_3060.replace("12000", "6000")], "cuda:1"),
        ([RTX_3060.replace("12000", "3000"), GB10], "cuda:1"),
        ([RTX_3060.replace("12000", "3000"), "NVIDIA T4, 7.5, ?, ?, 580.65.06"], "cuda:1"),
    ],
    ids=["larger", "freer", "equal", "supported", "unified", "of unknown size"],
)
def test_configure_and_serve_choose_the_same_gpu(host, monkeypatch, tiny_model, rows, wanted):
    host.has_gpus(*rows)
    host.has_nvcc("13.0.88", [75, 86, 89, 121])
    monkeypatch.setattr(machine, "available_memory", lambda: 64 * GIB)
    monkeypatch.setenv("LUCEBOX_HOST_RAM_GB", "64")
    settings = load_settings(model=str(tiny_model), device="auto")
    assert choose(probe(host.models), settings)["device"].value == wanted
    assert candidate_gpus(settings)[0] == wanted


def test_unified_memory_is_the_systems(host):
    host.has_gpus(GB10)
    facts = probe(host.models)
    (gpu,) = facts.gpus
    assert gpu.unified and (gpu.memory, gpu.free) == (facts.memory, facts.free_memory)
    assert "GB shared with the CPU, sm_121" in host.run("check").stdout


def test_stated_facts_win_but_can_be_hidden(host, monkeypatch):
    host.has_gpus(RTX_3060)
    for name, value in {"GPU_COUNT": 2, "VRAM_GB": 24, "DRIVER_MAJOR": 550}.items():
        monkeypatch.setenv(f"LUCEBOX_HOST_{name}", str(value))
    gpus, driver = find_gpus()
    assert [(gpu.sm, gpu.gigabytes) for gpu in gpus] == [(86, 24)] * 2 and driver.cuda == 12
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert len(find_gpus().gpus) == 1
    monkeypatch.setenv("LUCEBOX_HOST_VRAM_GB", "lots")
    assert "LUCEBOX_HOST_VRAM_GB" in host.refusal("check")


def test_a_stated_size_applies_to_the_gpus_that_are_there(host, monkeypatch):
    host.has_gpus(RTX_3060, RTX_4090)
    monkeypatch.setenv("LUCEBOX_HOST_VRAM_GB", "20")
    assert [(gpu.sm, gpu.room) for gpu in find_gpus().gpus] == [(86, 20 * GIB), (89, 20 * GIB)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert [gpu.sm for gpu in find_gpus().gpus] == [89]


def test_a_container_is_told_of_its_hosts_gpus(host, monkeypatch):
    monkeypatch.setenv("LUCEBOX_IN_IMAGE", "1")
    monkeypatch.setenv("LUCEBOX_HOST_GPUS", f"{RTX_3060};{RTX_4090}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    report = json.loads(host.run("check", "--json").stdout)
    assert [gpu["sm"] for gpu in report["facts"]["gpus"]] == [89]
    assert "set variant to cuda" in str(report["findings"])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs NVIDIA's header")
def test_the_driver_is_asked_first_and_nvml_for_what_is_free(host, tmp_path, monkeypatch):
    source = ROOT / "tests/support/libcuda.c"
    library = tmp_path / "driver.so"
    argv = "nvcc", "-shared", "-cudart", "none", "-Xcompiler", "-fPIC", source, "-o", library
    subprocess.run(argv, check=True)
    driver = ctypes.CDLL(library)
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    memories = {"GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0": SimpleNamespace(free=GIB)}
    nvml = SimpleNamespace(
        NVMLError=KeyError,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=str,
        nvmlDeviceGetMemoryInfo=memories.__getitem__,
        nvmlSystemGetDriverVersion=lambda: "570.1",
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    host.has_gpus(RTX_3060)
    gpus, driver = find_gpus()
    assert [tuple(gpu.model_dump().values()) for gpu in gpus] == [
        ("NVIDIA GeForce RTX 3090", 86, 24 * GIB, GIB, False),
        ("NVIDIA GB10", 121, 120 * GIB, None, True),
    ]
    assert driver == Driver("570.1", 12)
