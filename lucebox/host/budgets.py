"""Turns a machine's facts into the memory that a plan may count on at a later start."""

from typing import NamedTuple

from lucebox.console import warn
from lucebox.engine.gpus import GIB
from lucebox.errors import LuceboxError
from lucebox.host.facts import Facts
from lucebox.host.gpus import gpu_problem, requested_gpus
from lucebox.loader.devices import CUDA_CONTEXT_BYTES
from lucebox.loader.hardware import GpuRoom, Hardware, free_gpu_memory
from lucebox.settings import Settings

# Less RAM may be free at the next start, so a plan leaves a share of it, up to a limit.
RAM_MARGIN = 0.1
MAX_RAM_MARGIN = 1_500_000_000
WSL_RESERVE = GIB  # Windows takes video memory at any time, and reports it late.


class Budget(NamedTuple):
    hardware: Hardware
    reason: str = ""  # why no GPU is among it


def budgets_for(facts: Facts, requested: Settings) -> list[Budget]:
    """Returns what to try, in order. The CPU is no fallback for a GPU that the user named."""
    if requested.split and len(requested.devices) < 2:
        raise LuceboxError("--split needs a list in --device, such as cuda:0,cuda:1")
    ram = facts.free_memory - min(int(facts.free_memory * RAM_MARGIN), MAX_RAM_MARGIN)
    no_gpu = Hardware([], ram)
    if requested.devices:
        named = requested_gpus(requested)
        for index in named:
            if problem := _gpu_problem(facts, requested, index):
                raise LuceboxError(f"cannot use cuda:{index}: {problem}")
        return [Budget(Hardware([_room(facts, index) for index in named], ram))]
    if not facts.gpus:
        return [Budget(no_gpu, "there is no NVIDIA GPU")]

    usable = []
    for index in range(len(facts.gpus)):
        if problem := _gpu_problem(facts, requested, index):
            warn(f"cannot use cuda:{index}: {problem}. Then run `lucebox configure --overwrite`")
        else:
            usable.append(_room(facts, index))
    if not usable:
        return [Budget(no_gpu, "the GPU cannot be used: see `lucebox check`")]
    return [Budget(Hardware(usable, ram)), Budget(no_gpu, "the model does not fit on the GPU")]


def _gpu_problem(facts: Facts, requested: Settings, index: int) -> str | None:
    if problem := gpu_problem(facts, index):
        return problem
    if requested.runtime == "docker" and facts.toolkit == "none":
        return "Docker has no NVIDIA toolkit: see `lucebox check`"
    return None


def _room(facts: Facts, index: int) -> GpuRoom:
    gpu = facts.gpus[index]
    free = free_gpu_memory(gpu, facts.free_memory) - CUDA_CONTEXT_BYTES
    if facts.wsl:
        free -= WSL_RESERVE
    return GpuRoom(f"cuda:{index}", max(0, free), gpu.unified)
