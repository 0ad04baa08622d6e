"""The one list of GPUs, as `check`, `configure` and `serve` each see it."""

import ctypes
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from lucebox.engine.gpus import GIB, MIB, Driver, find_gpus
from lucebox.host.facts import probe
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
    cards, driver = find_gpus()
    assert [(c.sm, c.gigabytes, c.free) for c in cards] == [(86, 12, 12000 * MIB), (None,) * 3]
    assert driver == Driver("470.256.02", 11) and not any(card.unified for card in cards)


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
    assert [card.sm for card in find_gpus().cards] == wanted


def test_all_commands_number_the_cards_alike(host, monkeypatch, tiny_model):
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


def test_unified_memory_is_the_systems(host):
    host.has_gpus(GB10)
    facts = probe(host.models)
    (card,) = facts.gpus
    assert card.unified and (card.memory, card.free) == (facts.memory, facts.free_memory)
    assert "GB shared with the CPU, sm_121" in host.run("check").stdout


def test_stated_facts_win_but_can_be_hidden(host, monkeypatch):
    host.has_gpus(RTX_3060)
    for name, value in {"GPU_COUNT": 2, "VRAM_GB": 24, "DRIVER_MAJOR": 550}.items():
        monkeypatch.setenv(f"LUCEBOX_HOST_{name}", str(value))
    cards, driver = find_gpus()
    assert [(card.sm, card.gigabytes) for card in cards] == [(86, 24)] * 2 and driver.cuda == 12
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert len(find_gpus().cards) == 1
    monkeypatch.setenv("LUCEBOX_HOST_VRAM_GB", "lots")
    assert "LUCEBOX_HOST_VRAM_GB" in host.refusal("check")


def test_a_stated_size_applies_to_the_cards_that_are_there(host, monkeypatch):
    host.has_gpus(RTX_3060, RTX_4090)
    monkeypatch.setenv("LUCEBOX_HOST_VRAM_GB", "20")
    assert [(card.sm, card.room) for card in find_gpus().cards] == [(86, 20 * GIB), (89, 20 * GIB)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert [card.sm for card in find_gpus().cards] == [89]


def test_a_container_is_told_of_its_hosts_cards(host, monkeypatch):
    monkeypatch.setenv("LUCEBOX_IN_IMAGE", "1")
    monkeypatch.setenv("LUCEBOX_HOST_GPUS", f"{RTX_3060};{RTX_4090}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    report = json.loads(host.run("check", "--json").stdout)
    assert [card["sm"] for card in report["facts"]["gpus"]] == [89]
    assert "set variant to cuda" in str(report["findings"])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs NVIDIA's header")
def test_the_driver_is_asked_first_and_nvml_for_what_is_free(host, tmp_path, monkeypatch):
    source, library = ROOT / "tests/support/libcuda.c", tmp_path / "driver.so"
    words = "nvcc", "-shared", "-cudart", "none", "-Xcompiler", "-fPIC", source, "-o", library
    subprocess.run(words, check=True)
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
    cards, driver = find_gpus()
    assert [tuple(card.model_dump().values()) for card in cards] == [
        ("NVIDIA GeForce RTX 3090", 86, 24 * GIB, GIB, False),
        ("NVIDIA GB10", 121, 120 * GIB, None, True),
    ]
    assert driver == Driver("570.1", 12)
