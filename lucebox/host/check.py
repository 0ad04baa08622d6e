"""Checks the machine. Only a problem that stops the chosen runtime and device is a failure."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from lucebox.engine.cuda import usable_sm
from lucebox.engine.gpus import GIB, Driver, GpuInfo, GpuInventory
from lucebox.engine.nvcc import choose_compiler
from lucebox.errors import EngineError
from lucebox.host.facts import Facts
from lucebox.settings import Settings, read_environment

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
    findings.append(_check_docker(facts, settings))
    if facts.docker and facts.gpus:
        findings.append(_check_toolkit(facts, settings))
    findings.append(_check_systemd(facts))
    return CheckReport(facts, findings)


def requested_gpu(settings: Settings) -> int | None:
    """Returns the index of the GPU that the settings name, if they name one."""
    if settings.placement.startswith("cuda:"):
        return int(settings.placement.removeprefix("cuda:"))
    return None


def gpu_problem(facts: Facts, index: int) -> str | None:
    """Returns why this GPU cannot be used, and the remedy. `serve` applies the same rules."""
    driver = Driver(facts.driver, facts.cuda)
    try:
        sm = usable_sm(GpuInventory(facts.gpus, driver), index)
        if facts.has_cuda_library:
            return None
        if read_environment().in_image:
            return "this image has no CUDA back end: set variant to cuda and build again"
        choose_compiler(facts.compilers, sm, driver)
    except EngineError as error:
        return str(error)
    return None


def _check_cpu(facts: Facts) -> Finding:
    text = f"{facts.cpu}, {facts.cores} usable cores, {facts.kernels[0]} kernels"
    if facts.kernels[0] == "portable":
        return Finding(
            "warn", "cpu", text, "expect low speed; in a VM, pass the host's CPU through"
        )
    return Finding("ok", "cpu", text)


def _check_memory(facts: Facts) -> Finding:
    text = f"{facts.memory / GIB:.1f} GB, {facts.free_memory / GIB:.1f} free"
    if facts.memory >= RECOMMENDED_MEMORY:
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
    requested = requested_gpu(settings)
    for index, gpu in enumerate(facts.gpus):
        subject = f"gpu {index}"
        text = f"{_describe_gpu(gpu)}, driver {facts.driver or '?'}"
        if problem := gpu_problem(facts, index):
            yield Finding("fail" if index == requested else "warn", subject, text, problem)
        elif gpu.gigabytes and gpu.gigabytes < RECOMMENDED_VRAM_GB:
            fix = f"under {RECOMMENDED_VRAM_GB} GB: configure will pick a smaller model or context"
            yield Finding("warn", subject, text, fix)
        else:
            yield Finding("ok", subject, text)

    if requested is not None and requested >= len(facts.gpus):
        if problem := gpu_problem(facts, requested):
            yield Finding("fail", f"gpu {requested}", "not found", problem)
        else:
            # A prebuilt back end may still reach a GPU that could not be listed.
            yield Finding("ok", f"gpu {requested}", "not found")
    elif not facts.gpus:
        yield Finding("ok", "gpu", "none, so the CPU will serve")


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
    is_needed = settings.runtime == "docker" and requested_gpu(settings) is not None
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
