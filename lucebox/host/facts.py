"""What this machine has."""

import platform
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from lucebox import machine
from lucebox.engine import kernel_sets
from lucebox.errors import LuceboxError, first_problem
from lucebox.host.scripts import probed_facts
from lucebox.settings import Process
from lucebox.settings.environment import host_facts

MIB, GIB = 1 << 20, 1 << 30
Toolkit = Literal["runtime", "cdi", "installed-unwired", "none"]


class Gpu(BaseModel):
    name: str
    sm: int | None = None
    memory: int | None = None  # bytes
    free: int | None = None

    @property
    def gigabytes(self) -> int | None:
        """As on the box: a 12 GB card reports a little less."""
        return round(self.memory / GIB) if self.memory else None


class Facts(BaseModel):
    cpu: str
    kernels: list[str]
    cores: int
    memory: int  # bytes
    free_memory: int
    free_disk: int
    gpus: list[Gpu] = []
    driver: str | None = None
    wsl: bool = False
    systemd: bool = False
    docker: str | None = None  # the engine's version
    toolkit: Toolkit = "none"


class _Stated(BaseModel):
    """The output of share/host/facts.sh, or LUCEBOX_HOST_ variables."""

    model_config = ConfigDict(alias_generator=str.upper, allow_inf_nan=False)

    nproc: PositiveInt | None = None
    ram_gb: PositiveFloat | None = None
    gpus: str = ""  # nvidia-smi's rows, between semicolons
    gpu_vendor: str = "nvidia"
    gpu_name: str | None = None
    gpu_count: int | None = None
    gpu_sm: str = ""
    vram_gb: float | None = None
    driver_version: str | None = None
    driver_major: str | None = None
    is_wsl: bool = False
    has_systemd: bool = False
    has_docker: bool = False
    docker_version: str = "unknown"
    has_ctk: Toolkit = "none"


def probe(models: Path) -> Facts:
    try:
        stated = _Stated(**({} if Process().in_image else probed_facts()) | host_facts())
    except ValidationError as error:
        raise LuceboxError("LUCEBOX_HOST_{}: {}".format(*first_problem(error))) from None
    gpus, driver = _gpus(stated)
    memory = int(stated.ram_gb * GIB) if stated.ram_gb else psutil.virtual_memory().total
    cores = machine.usable_cores()
    return Facts(
        cpu=_cpu_name(),
        kernels=kernel_sets()[:-1],  # less the reference
        cores=min(cores, stated.nproc or cores),
        memory=memory,
        free_memory=min(memory, machine.available_memory()),
        free_disk=shutil.disk_usage(next(p for p in (models, *models.parents) if p.exists())).free,
        gpus=gpus,
        driver=stated.driver_version or stated.driver_major or driver,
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


def _gpus(stated: _Stated) -> tuple[list[Gpu], str | None]:
    if stated.gpu_vendor.lower() != "nvidia" or stated.gpu_count == 0:
        return [], None
    if stated.gpu_name or stated.vram_gb:
        memory = int(stated.vram_gb * GIB) if stated.vram_gb else None
        gpu = Gpu(name=stated.gpu_name or "GPU", sm=_number(stated.gpu_sm), memory=memory)
        return [gpu] * (stated.gpu_count or 1), None
    return _from_nvml() or _from_nvidia_smi(stated.gpus)


def _from_nvml() -> tuple[list[Gpu], str] | None:
    import pynvml as nvml

    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        gpus = []
        for card in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())):
            major, minor = nvml.nvmlDeviceGetCudaComputeCapability(card)
            name, memory = nvml.nvmlDeviceGetName(card), nvml.nvmlDeviceGetMemoryInfo(card)
            gpus.append(
                Gpu(name=name, sm=10 * major + minor, memory=memory.total, free=memory.free)
            )
        return gpus, nvml.nvmlSystemGetDriverVersion()
    return None


def _from_nvidia_smi(rows: str) -> tuple[list[Gpu], str | None]:
    gpus, driver = [], None
    for row in rows.split(";"):
        if len(cells := row.rsplit(", ", 4)) == 5:
            name, sm, total, free, driver = cells
            sizes = [mebibytes and mebibytes * MIB for mebibytes in map(_number, (total, free))]
            gpus.append(Gpu(name=name, sm=_number(sm), memory=sizes[0], free=sizes[1]))
    return gpus, driver


def _number(text: str) -> int | None:
    """8.6 and sm_86 are 86. nvidia-smi says [N/A] for what it cannot tell."""
    digits = re.sub(r"\D", "", text)
    return int(digits) if digits else None
