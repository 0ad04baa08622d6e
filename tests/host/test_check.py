import json

import pytest

from lucebox.engine.gpus import GIB
from lucebox.host.check import check_host
from lucebox.host.facts import probe
from lucebox.settings import Settings
from support.machines import MACHINES


def test_a_bare_machine(host):
    facts = probe(host.models)
    assert (facts.gpus, facts.docker, facts.systemd) == ([], None, False)
    assert facts.cores >= 1 and 0 < facts.free_memory <= facts.memory and facts.free_disk > 0


def test_docker_and_systemd(host):
    host.has("docker", """[[ $1 == version ]] && echo 28.2 || echo '{"nvidia":{}}'""")
    host.has("systemctl")
    facts = probe(host.models)
    assert (facts.docker, facts.toolkit, facts.systemd) == ("28.2", "runtime", True)


def test_stated_facts_win(host, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    stated = {"NPROC": 1, "RAM_GB": 2, "GPU_NAME": "G", "GPU_COUNT": 2, "GPU_SM": 86, "VRAM_GB": 24}
    for name, value in (stated | {"IS_WSL": 1, "DRIVER_MAJOR": 470, "HAS_CTK": "cdi"}).items():
        monkeypatch.setenv(f"LUCEBOX_HOST_{name}", str(value))
    facts = probe(host.models)
    assert (facts.cores, facts.memory, facts.wsl, facts.toolkit) == (1, 2 * GIB, True, "cdi")
    assert [(gpu.sm, gpu.gigabytes) for gpu in facts.gpus] == [(86, 24)] * 2
    monkeypatch.setenv("LUCEBOX_HOST_NPROC", "many")
    assert "LUCEBOX_HOST_NPROC" in host.refusal("check")


DOCKER_GPU = {"runtime": "docker", "device": "cuda:0"}
SMALL_GPU = {"gpus": MACHINES["4070"].gpus}


@pytest.mark.parametrize(
    ("changes", "settings", "expected"),
    [
        ({}, DOCKER_GPU, {}),
        ({"docker": None}, {}, {}),
        ({"docker": None}, DOCKER_GPU, {"docker": "fail"}),
        ({"toolkit": "none"}, {}, {"nvidia toolkit": "warn"}),
        ({"toolkit": "none"}, DOCKER_GPU, {"nvidia toolkit": "fail"}),
        ({"toolkit": "installed-unwired"}, DOCKER_GPU, {"nvidia toolkit": "warn"}),
        ({"compilers": []}, {}, {"gpu 0": "warn"}),
        ({"compilers": [], "has_cuda_library": True}, DOCKER_GPU, {}),
        ({"driver": "470.1", "cuda": 11}, {}, {"gpu 0": "warn"}),
        ({"driver": "470.1", "cuda": 11}, DOCKER_GPU, {"gpu 0": "fail"}),
        ({}, {"device": "cuda:1"}, {"gpu 1": "fail"}),
        ({}, {"device": "cuda:0,cpu"}, {}),
        ({}, {"device": "cuda:0,cuda:1"}, {"gpu 1": "fail"}),
        ({"toolkit": "none"}, DOCKER_GPU | {"device": "cpu,cuda:0"}, {"nvidia toolkit": "fail"}),
        (SMALL_GPU, {}, {}),
        (SMALL_GPU | {"free_memory": 13 * GIB}, {}, {"experts in RAM": "warn"}),
        (SMALL_GPU | {"free_memory": 13 * GIB}, {"device": "cpu"}, {}),
        ({"gpus": 2 * SMALL_GPU["gpus"], "free_memory": 13 * GIB}, {}, {}),
        (SMALL_GPU | {"wsl": True}, {}, {"pinned memory": "warn"}),
        ({"wsl": True}, {"expert_cache": "4GB"}, {"pinned memory": "warn"}),
        ({"memory": 8 * GIB, "free_disk": GIB}, {}, {"memory": "warn", "disk": "warn"}),
        ({"systemd": False, "kernels": ["portable"]}, {}, {"user systemd": "warn", "cpu": "warn"}),
    ],
)
def test_only_what_stops_the_chosen_setup_fails(changes, settings, expected):
    facts = MACHINES["3090"].model_copy(update=changes)
    findings = check_host(facts, Settings(**settings)).findings
    problems = [finding for finding in findings if finding.status != "ok"]
    assert {finding.subject: finding.status for finding in problems} == expected
    assert all(finding.fix for finding in problems)


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"memory": 16 * GIB}, "add RAM"),
        ({"memory": 16 * GIB, "wsl": True}, ".wslconfig"),
        ({"memory_limit": 16 * GIB}, "MemoryMax"),
        ({}, "other programs"),
    ],
)
def test_what_keeps_the_experts_out_of_ram_is_named(changes, advice):
    facts = MACHINES["4070"].model_copy(update=changes | {"free_memory": 13 * GIB})
    findings = {finding.subject: finding for finding in check_host(facts, Settings()).findings}
    assert advice in findings["experts in RAM"].fix


def test_a_limit_on_the_services_unit_counts(host):
    host.has("systemctl", "[[ $* != *MemoryMax* ]] || echo infinity")
    assert probe(host.models).free_memory > 1 << 28
    host.has("systemctl", f"[[ $* != *MemoryMax* ]] || echo {1 << 28}")
    facts = probe(host.models)
    assert facts.free_memory == facts.memory_limit == 1 << 28


def test_the_command(host):
    assert "your own supervisor" in host.run("check").stdout
    report = json.loads(host.run("check", "--json", "--runtime", "docker", status=1).stdout)
    assert not report["ok"] and report["facts"]["docker"] is None
