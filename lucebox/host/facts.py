"""What this machine has."""

import platform
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from lucebox import machine
from lucebox.engine import kernel_sets
from lucebox.engine.gpus import GIB, GpuInfo, find_gpus
from lucebox.engine.nvcc import Nvcc, find_compilers
from lucebox.host.scripts import probed_facts
from lucebox.settings import Process
from lucebox.settings.environment import StatedFacts

Toolkit = Literal["runtime", "cdi", "installed-unwired", "none"]


class Facts(BaseModel):
    cpu: str
    kernels: list[str]
    cores: int
    memory: int  # bytes
    free_memory: int
    free_disk: int
    gpus: list[GpuInfo] = []
    driver: str | None = None
    cuda: int | None = None  # the newest major version that the driver runs
    compilers: list[Nvcc] = Field([], exclude=True)  # their paths do not belong in a snapshot
    has_cuda_library: bool = False  # that is built already, and so needs no compiler
    wsl: bool = False
    systemd: bool = False
    docker: str | None = None  # the engine's version
    toolkit: Toolkit = "none"  # NVIDIA's, for containers


class _Stated(StatedFacts):
    nproc: PositiveInt | None = None
    ram_gb: PositiveFloat | None = None
    is_wsl: bool = False
    has_systemd: bool = False
    has_docker: bool = False
    docker_version: str = "unknown"
    has_ctk: Toolkit = "none"


def probe(models: Path) -> Facts:
    process = Process()
    stated = _Stated.read(**({} if process.in_image else probed_facts()))
    cards, driver = find_gpus()
    memory = int(stated.ram_gb * GIB) if stated.ram_gb else psutil.virtual_memory().total
    free_memory = min(memory, machine.available_memory())
    shared = {"memory": memory, "free": free_memory}
    cores = machine.usable_cores()
    return Facts(
        cpu=_cpu_name(),
        kernels=kernel_sets()[:-1],  # less the reference
        cores=min(cores, stated.nproc or cores),
        memory=memory,
        free_memory=free_memory,
        free_disk=shutil.disk_usage(next(p for p in (models, *models.parents) if p.exists())).free,
        gpus=[card.model_copy(update=shared) if card.unified else card for card in cards],
        driver=driver.version,
        cuda=driver.cuda,
        compilers=find_compilers() if cards else [],
        has_cuda_library=bool(process.cuda_library),
        wsl=stated.is_wsl,
        systemd=stated.has_systemd,
        docker=stated.docker_version if stated.has_docker else None,
        toolkit=stated.has_ctk,
    )


def _cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.machine()
