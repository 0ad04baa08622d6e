"""Judges the facts. Only what stops the chosen runtime and device is a failure."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from lucebox.engine.cuda import usable_sm
from lucebox.engine.gpus import GIB, Driver, GpuInfo, GpuInventory
from lucebox.engine.nvcc import choose_compiler
from lucebox.errors import EngineError
from lucebox.host.facts import Facts
from lucebox.settings import Process, Settings

TOOLKIT_GUIDE = "https://docs.nvidia.com/datacenter/cloud-native/container-toolkit/"
WIRE_TOOLKIT = "sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker"

Status = Literal["ok", "warn", "fail"]


class Finding(NamedTuple):
    status: Status
    subject: str
    text: str
    fix: str = ""


def _finding(subject: str, text: str, fix: str | None, is_fatal: bool = False) -> Finding:
    return Finding("ok" if not fix else "fail" if is_fatal else "warn", subject, text, fix or "")


def check(facts: Facts, settings: Settings) -> list[Finding]:
    return [*_machine(facts, settings), *_gpus(facts, settings), *_runtime(facts, settings)]


def gpu_problem(facts: Facts, index: int) -> str | None:
    """Why this GPU cannot be used, and what to do about it. `serve` goes by the same rules."""
    driver = Driver(facts.driver, facts.cuda)
    try:
        sm = usable_sm(GpuInventory(facts.gpus, driver), index)
        if facts.has_cuda_library:
            return None
        if Process().in_image:
            return "this image has no CUDA back end: set variant to cuda and build again"
        choose_compiler(facts.compilers, sm, driver)
    except EngineError as error:
        return str(error)
    return None


def _machine(facts: Facts, settings: Settings) -> Iterator[Finding]:
    text = f"{facts.cpu}, {facts.cores} usable cores, {facts.kernels[0]} kernels"
    is_slow = facts.kernels[0] == "portable"
    yield _finding("cpu", text, "expect low speed; in a VM, pass the host's CPU through" * is_slow)

    fix = "raise memory= in .wslconfig" if facts.wsl else "configure will pick a model that fits"
    text = f"{facts.memory / GIB:.1f} GB, {facts.free_memory / GIB:.1f} free"
    # Firmware keeps up to 1 GB of a 16 GB machine.
    yield _finding("memory", text, f"under 16 GB: {fix}" * (facts.memory < 15 * GIB))

    text = f"{facts.free_disk / GIB:.0f} GB free for {settings.models}"
    fix = "models take 7 to 25 GB: free some, or run `lucebox config set models FOLDER`"
    yield _finding("disk", text, fix * (facts.free_disk < 25 * GIB))
    if facts.wsl:
        fix = "Windows drives are slow from here: keep models in your Linux home"
        yield _finding("wsl", "yes", fix * settings.models.is_relative_to("/mnt"))


def _gpus(facts: Facts, settings: Settings) -> Iterator[Finding]:
    chosen = int(settings.placement[5:]) if settings.placement.startswith("cuda:") else -1
    for index, card in enumerate(facts.gpus):
        text = f"{_described(card)}, driver {facts.driver or '?'}"
        if problem := gpu_problem(facts, index):
            yield _finding(f"gpu {index}", text, problem, index == chosen)
        else:
            fix = "under 22 GB: configure will pick a smaller model or context"
            yield _finding(f"gpu {index}", text, fix * ((card.gigabytes or 22) < 22))
    if chosen >= len(facts.gpus):
        yield _finding(f"gpu {chosen}", "not found", gpu_problem(facts, chosen), True)
    elif not facts.gpus:
        yield _finding("gpu", "none, so the CPU will serve", None)


def _described(card: GpuInfo) -> str:
    memory = f"{card.gigabytes or '?'} GB{' shared with the CPU' if card.unified else ''}"
    return f"{card.name}, {memory}, sm_{card.sm or '?'}"


def _runtime(facts: Facts, settings: Settings) -> Iterator[Finding]:
    in_docker = settings.runtime == "docker"
    fix = "install and start Docker, then `sudo usermod -aG docker $USER` and log in again"
    text = facts.docker or ("not reachable" if in_docker else "not reachable, and not needed")
    yield _finding("docker", text, fix * (in_docker and not facts.docker), True)
    if facts.docker and facts.gpus:
        fixes = {"none": f"install it from {TOOLKIT_GUIDE}", "installed-unwired": WIRE_TOOLKIT}
        is_fatal = in_docker and settings.placement.startswith("cuda") and facts.toolkit == "none"
        yield _finding("nvidia toolkit", facts.toolkit, fixes.get(facts.toolkit), is_fatal)

    how = (
        "set systemd=true under [boot] in /etc/wsl.conf"
        if facts.wsl
        else "log in directly or by ssh"
    )
    fix = f"{how}, or run `lucebox serve` under tmux or your own supervisor"
    yield _finding("user systemd", "yes" if facts.systemd else "no", fix * (not facts.systemd))
