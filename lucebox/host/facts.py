"""Probes this machine's hardware and services."""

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
from lucebox.host.scripts import run_facts_script
from lucebox.settings import read_environment
from lucebox.settings.environment import StatedFacts

Toolkit = Literal["runtime", "cdi", "installed-unwired", "none"]


class Facts(BaseModel):
    """The field names are the keys in `check --json` and in a benchmark snapshot's `host`."""

    cpu: str
    kernels: list[str]
    cores: int
    memory: int  # bytes
    free_memory: int
    memory_limit: int | None = None  # of this container or cgroup, or of the service's unit
    free_disk: int
    gpus: list[GpuInfo] = []
    driver: str | None = None
    cuda: int | None = None  # the newest major version of CUDA that the driver runs
    compilers: list[Nvcc] = Field([], exclude=True)  # Local paths do not belong in a snapshot.
    has_cuda_library: bool = False  # A prebuilt CUDA back end needs no compiler.
    wsl: bool = False
    systemd: bool = False
    docker: str | None = None  # the version of Docker's engine
    toolkit: Toolkit = "none"  # the state of NVIDIA's container toolkit


class _ReportedFacts(StatedFacts):
    """These facts come from facts.sh, or from LUCEBOX_HOST_ variables, which take precedence."""

    nproc: PositiveInt | None = None
    ram_gb: PositiveFloat | None = None
    is_wsl: bool = False
    has_systemd: bool = False
    service_memory_max: PositiveInt | None = None
    has_docker: bool = False
    docker_version: str = "unknown"
    has_ctk: Toolkit = "none"


def probe(models: Path) -> Facts:
    environment = read_environment()
    # In a container, the launcher has run the script on the host and passed its output along.
    probed = {} if environment.in_image else run_facts_script()
    stated = _ReportedFacts.read(**probed)
    gpus, driver = find_gpus()
    memory = int(stated.ram_gb * GIB) if stated.ram_gb else psutil.virtual_memory().total
    # A container is no part of the unit that starts it.
    service_limit = None if environment.in_image else stated.service_memory_max
    limit = min(memory, machine.memory_limit() or memory, service_limit or memory)
    free_memory = min(limit, machine.available_memory())
    system_memory = {"memory": memory, "free": free_memory}
    cores = machine.usable_cores()
    existing_folder = next(folder for folder in (models, *models.parents) if folder.exists())
    return Facts(
        cpu=_cpu_name(),
        kernels=kernel_sets()[:-1],  # The last set is the reference, which is only for tests.
        cores=min(cores, stated.nproc or cores),
        memory=memory,
        free_memory=free_memory,
        memory_limit=limit if limit < memory else None,
        free_disk=shutil.disk_usage(existing_folder).free,
        gpus=[gpu.model_copy(update=system_memory) if gpu.unified else gpu for gpu in gpus],
        driver=driver.version,
        cuda=driver.cuda,
        compilers=find_compilers() if gpus else [],
        has_cuda_library=bool(environment.cuda_library),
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
