"""Checks the machine. Only a problem that stops the chosen runtime and device is a failure."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from lucebox.engine.gpus import GIB, GpuInfo
from lucebox.host.budgets import MAX_RAM_MARGIN
from lucebox.host.catalogue import MIXTURE
from lucebox.host.facts import Facts
from lucebox.host.gpus import gpu_problem, requested_gpus
from lucebox.loader.experts import RAM_RESERVE
from lucebox.settings import Settings

TOOLKIT_GUIDE = "https://docs.nvidia.com/datacenter/cloud-native/container-toolkit/"
TOOLKIT_FIXES = {
    "none": f"install it from {TOOLKIT_GUIDE}",
    "installed-unwired": (
        "sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker"
    ),
}
RECOMMENDED_MEMORY = 15 * GIB  # Firmware keeps up to 1 GB of a 16 GB machine.
RECOMMENDED_DISK = 25 * GIB
RECOMMENDED_VRAM_GB = 22

FindingStatus = Literal["ok", "warn", "fail"]


class Finding(NamedTuple):
    """The field names are the keys of `lucebox check --json`."""

    status: FindingStatus
    subject: str
    text: str
    fix: str = ""


class CheckReport(NamedTuple):
    facts: Facts
    findings: list[Finding]

    @property
    def is_ok(self) -> bool:
        return all(finding.status != "fail" for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        findings = [finding._asdict() for finding in self.findings]
        return {"ok": self.is_ok, "findings": findings, "facts": self.facts.model_dump()}

    def rows(self) -> Iterator[list[str]]:
        for finding in self.findings:
            yield [finding.status, finding.subject, finding.text]
            if finding.fix:
                yield ["", "", f"-> {finding.fix}"]


def check_host(facts: Facts, settings: Settings) -> CheckReport:
    findings = [_check_cpu(facts), _check_memory(facts), _check_disk(facts, settings)]
    if facts.wsl:
        findings.append(_check_wsl(settings))
    findings += _check_gpus(facts, settings)
    findings += _check_offloading(facts, settings)
    findings.append(_check_docker(facts, settings))
    if facts.docker and facts.gpus:
        findings.append(_check_toolkit(facts, settings))
    findings.append(_check_systemd(facts))
    return CheckReport(facts, findings)


def _check_cpu(facts: Facts) -> Finding:
    text = f"{facts.cpu}, {facts.cores} usable cores, {facts.kernels[0]} kernels"
    if facts.kernels[0] == "portable":
        return Finding(
            "warn", "cpu", text, "expect low speed; in a VM, pass the host's CPU through"
        )
    return Finding("ok", "cpu", text)


def _check_memory(facts: Facts) -> Finding:
    text = f"{facts.memory / GIB:.1f} GB, {facts.free_memory / GIB:.1f} free"
    if facts.memory_limit:
        text += f", limited to {facts.memory_limit / GIB:.1f} by a container or a systemd unit"
    if (facts.memory_limit or facts.memory) >= RECOMMENDED_MEMORY:
        return Finding("ok", "memory", text)
    fix = "raise memory= in .wslconfig" if facts.wsl else "configure will pick a model that fits"
    return Finding("warn", "memory", text, f"under 16 GB: {fix}")


def _check_disk(facts: Facts, settings: Settings) -> Finding:
    text = f"{facts.free_disk / GIB:.0f} GB free for {settings.models}"
    if facts.free_disk >= RECOMMENDED_DISK:
        return Finding("ok", "disk", text)
    fix = "models take 7 to 25 GB: free some, or run `lucebox config set models FOLDER`"
    return Finding("warn", "disk", text, fix)


def _check_wsl(settings: Settings) -> Finding:
    if settings.models.is_relative_to("/mnt"):
        fix = "Windows drives are slow from here: keep models in your Linux home"
        return Finding("warn", "wsl", "yes", fix)
    return Finding("ok", "wsl", "yes")


def _check_gpus(facts: Facts, settings: Settings) -> Iterator[Finding]:
    requested = requested_gpus(settings)
    for index, gpu in enumerate(facts.gpus):
        subject = f"gpu {index}"
        text = f"{_describe_gpu(gpu)}, driver {facts.driver or '?'}"
        if problem := gpu_problem(facts, index):
            yield Finding("fail" if index in requested else "warn", subject, text, problem)
        else:
            yield Finding("ok", subject, text)

    for index in requested:
        if index >= len(facts.gpus):
            yield Finding("fail", f"gpu {index}", "not found", str(gpu_problem(facts, index)))
    if not facts.gpus and not requested:
        yield Finding("ok", "gpu", "none, so the CPU will serve")


def _check_offloading(facts: Facts, settings: Settings) -> Iterator[Finding]:
    """Speaks only if the GPUs are too small for a large model, or an expert cache is asked for."""
    indices = requested_gpus(settings) if settings.devices else range(len(facts.gpus))
    gpus = [gpu for i, gpu in enumerate(facts.gpus) if i in indices and not gpu_problem(facts, i)]
    if not gpus or any(gpu.unified or not gpu.gigabytes for gpu in gpus):
        return
    vram = sum(gpu.gigabytes or 0 for gpu in gpus)
    if vram >= RECOMMENDED_VRAM_GB and settings.expert_cache == "auto":
        return

    needed = MIXTURE.expert_bytes() + RAM_RESERVE + MAX_RAM_MARGIN
    text = (
        f"beside {vram} GB of video memory, {MIXTURE.name} needs {needed / GIB:.1f} GB of free "
        "RAM to keep all its experts there"
    )
    if facts.free_memory >= needed:
        yield Finding("ok", "experts in RAM", text)
    else:
        fix = f"{_how_to_get_memory(facts, needed)}; until then, the rest must fit on the GPU"
        yield Finding("warn", "experts in RAM", text, fix)
    yield _check_pinning(facts)


def _how_to_get_memory(facts: Facts, needed: int) -> str:
    if facts.memory < needed:
        return "raise memory= in .wslconfig" if facts.wsl else "add RAM"
    if facts.memory_limit and facts.memory_limit < needed:
        return "raise the container's --memory or the unit's MemoryMax"
    return "stop a running server or other programs"


def _check_pinning(facts: Facts) -> Finding:
    """NVIDIA's driver pins pages by itself, so `ulimit -l` does not limit it."""
    if facts.wsl:
        fix = "experts that it refuses to pin give the same replies more slowly; serve says so"
        return Finding("warn", "pinned memory", "Windows limits it, at times to about 1 GB", fix)
    if facts.memory_limit:
        limit = f"{facts.memory_limit / GIB:.1f} GB"
        return Finding("ok", "pinned memory", f"it counts against the limit of {limit}")
    return Finding("ok", "pinned memory", "only RAM limits it, and it cannot be swapped out")


def _describe_gpu(gpu: GpuInfo) -> str:
    memory = f"{gpu.gigabytes or '?'} GB"
    if gpu.unified:
        memory += " shared with the CPU"
    return f"{gpu.name}, {memory}, sm_{gpu.sm or '?'}"


def _check_docker(facts: Facts, settings: Settings) -> Finding:
    if facts.docker:
        return Finding("ok", "docker", facts.docker)
    if settings.runtime != "docker":
        return Finding("ok", "docker", "not reachable, and not needed")
    fix = "install and start Docker, then `sudo usermod -aG docker $USER` and log in again"
    return Finding("fail", "docker", "not reachable", fix)


def _check_toolkit(facts: Facts, settings: Settings) -> Finding:
    fix = TOOLKIT_FIXES.get(facts.toolkit)
    if not fix:
        return Finding("ok", "nvidia toolkit", facts.toolkit)
    is_needed = settings.runtime == "docker" and bool(requested_gpus(settings))
    is_fatal = is_needed and facts.toolkit == "none"
    return Finding("fail" if is_fatal else "warn", "nvidia toolkit", facts.toolkit, fix)


def _check_systemd(facts: Facts) -> Finding:
    if facts.systemd:
        return Finding("ok", "user systemd", "yes")
    if facts.wsl:
        remedy = "set systemd=true under [boot] in /etc/wsl.conf"
    else:
        remedy = "log in directly or by ssh"
    fix = f"{remedy}, or run `lucebox serve` under tmux or your own supervisor"
    return Finding("warn", "user systemd", "no", fix)
