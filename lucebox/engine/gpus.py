"""Lists the NVIDIA GPUs that this process may use. Every command takes `cuda:N` from this list."""

import ctypes
import os
import re
import shutil
import subprocess
from contextlib import suppress
from typing import Any, NamedTuple, Self
from uuid import UUID

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat

from lucebox.settings.environment import StatedFacts, cuda_visible_devices

MIB = 1 << 20
GIB = 1 << 30
OLDEST_SM = 75  # Turing
OLDEST_DRIVERS = {12: 525, 13: 580}  # by the major version of CUDA that they run
SMI_COLUMNS = "name,compute_cap,memory.total,memory.free,driver_version"  # as in facts.sh
SMI_TIMEOUT_SECONDS = 10
WSL_FOLDER = "/usr/lib/wsl/lib"  # has nvidia-smi, and is not on a service's PATH

# These are values of CUdevice_attribute in cuda.h.
INTEGRATED = 18
CAPABILITY_MAJOR = 75
CAPABILITY_MINOR = 76


class GpuInfo(BaseModel):
    """A field that could not be found out is None."""

    model_config = ConfigDict(frozen=True)

    name: str
    sm: int | None = None  # the compute capability: 8.6 is 86
    memory: int | None = None  # bytes
    free: int | None = None
    unified: bool = False  # it has no memory of its own and takes the system's, as a DGX Spark does

    @property
    def gigabytes(self) -> int | None:
        """The nominal size is rounded, since a 12 GB GPU reports a little less."""
        return round(self.memory / GIB) if self.memory else None

    @property
    def room(self) -> int:
        """All memory counts as free where the free bytes are unknown."""
        if self.free is None:
            return self.memory or 0
        return self.free


class Driver(NamedTuple):
    version: str | None = None  # such as 580.65.06
    cuda: int | None = None  # the newest major version of CUDA that it runs

    @classmethod
    def of_version(cls, version: str | None) -> Self:
        major = (version or "").partition(".")[0]
        if not major.isdigit():
            return cls(version)
        runs = [cuda for cuda, oldest in OLDEST_DRIVERS.items() if int(major) >= oldest]
        return cls(version, max(runs, default=min(OLDEST_DRIVERS) - 1))

    def runs(self, cuda: int) -> bool:
        """A driver of unknown version is taken to run any CUDA."""
        return self.cuda is None or self.cuda >= cuda


class GpuInventory(NamedTuple):
    gpus: list[GpuInfo]
    driver: Driver


class _StatedGpus(StatedFacts):
    gpus: str = ""  # nvidia-smi's rows between semicolons, from the host of a container
    gpu_vendor: str = "nvidia"
    gpu_name: str | None = None
    gpu_count: NonNegativeInt | None = None
    gpu_sm: str = ""
    vram_gb: PositiveFloat | None = None
    driver_version: str | None = None
    driver_major: str | None = None


def find_gpus() -> GpuInventory:
    """Asks CUDA's driver, or nvidia-smi where that does not answer. Stated facts override both."""
    stated = _StatedGpus.read()
    if stated.gpu_vendor.lower() != "nvidia" or stated.gpu_count == 0:
        return GpuInventory([], Driver())
    rows = stated.gpus.split(";") if stated.gpus else None
    gpus, driver = _from_driver() or _from_nvidia_smi(rows or _nvidia_smi(SMI_COLUMNS))
    if version := stated.driver_version or stated.driver_major:
        driver = Driver.of_version(version)
    if stated.gpu_name or stated.vram_gb:
        if stated.gpu_count or not gpus:
            placeholder = GpuInfo(name="GPU", sm=next((gpu.sm for gpu in gpus), None))
            gpus = _visible([placeholder] * (stated.gpu_count or 1))
        gpus = [_with_stated(gpu, stated) for gpu in gpus]
    return GpuInventory(gpus, driver)


def _with_stated(gpu: GpuInfo, stated: _StatedGpus) -> GpuInfo:
    changes = {"name": stated.gpu_name or gpu.name, "sm": _number(stated.gpu_sm) or gpu.sm}
    if stated.vram_gb:
        changes |= {"memory": int(stated.vram_gb * GIB), "free": None, "unified": False}
    return gpu.model_copy(update=changes)


def _from_driver() -> GpuInventory | None:
    """The driver applies CUDA_VISIBLE_DEVICES itself."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the order of nvidia-smi
    # A driver that lacks one of these functions is far too old to serve.
    with suppress(OSError, AttributeError):
        libcuda = ctypes.CDLL("libcuda.so.1")
        count = ctypes.c_int()
        cuda_version = ctypes.c_int()
        if libcuda.cuInit(0) or libcuda.cuDeviceGetCount(ctypes.byref(count)):
            return None
        libcuda.cuDriverGetVersion(ctypes.byref(cuda_version))  # 13.0 is 13000
        gpus = [_describe(libcuda, index) for index in range(count.value)]
        return GpuInventory(gpus, Driver(_driver_version(), cuda_version.value // 1000))
    return None


def _describe(libcuda: Any, index: int) -> GpuInfo:
    device = ctypes.c_int()
    memory = ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    uuid = ctypes.create_string_buffer(16)
    libcuda.cuDeviceGet(ctypes.byref(device), index)
    libcuda.cuDeviceGetName(name, len(name), device)
    libcuda.cuDeviceGetUuid(uuid, device)
    libcuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        libcuda.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    free = _free_bytes(f"GPU-{UUID(bytes=uuid.raw)}")
    if free is not None:
        free = min(free, memory.value)  # NVML may answer for the whole GPU of a MIG instance
    return GpuInfo(
        name=name.value.decode(errors="replace"),
        sm=10 * attribute(CAPABILITY_MAJOR) + attribute(CAPABILITY_MINOR),
        memory=memory.value,
        free=free,
        unified=bool(attribute(INTEGRATED)),
    )


def _free_bytes(uuid: str) -> int | None:
    """Asks NVML, since CUDA would need a context, which takes memory on every GPU."""
    import pynvml as nvml  # a host without a driver need not import it

    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        return int(nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(uuid)).free)
    return None


def _driver_version() -> str | None:
    import pynvml as nvml

    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        return str(nvml.nvmlSystemGetDriverVersion())
    return None


def _from_nvidia_smi(rows: list[str]) -> GpuInventory:
    gpus = []
    version = None
    column_count = len(SMI_COLUMNS.split(","))
    for row in rows:
        cells = row.rsplit(", ", column_count - 1)  # a name may hold a comma
        if len(cells) != column_count:
            continue
        name, capability, total, free, version = cells
        sm = _number(capability)
        unified = sm is not None and total in ("[N/A]", "[Not Supported]")
        gpus.append(
            GpuInfo(name=name, sm=sm, memory=_bytes(total), free=_bytes(free), unified=unified)
        )
    return GpuInventory(_visible(gpus), Driver.of_version(version))


def _nvidia_smi(columns: str) -> list[str]:
    if program := shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=WSL_FOLDER):
        argv = [program, "--format=csv,noheader,nounits", f"--query-gpu={columns}"]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                argv, capture_output=True, text=True, timeout=SMI_TIMEOUT_SECONDS, check=True
            ).stdout.splitlines()
    return []


def _visible(gpus: list[GpuInfo]) -> list[GpuInfo]:
    """Applies CUDA_VISIBLE_DEVICES as CUDA does: the list ends at an entry that names no GPU."""
    entries = cuda_visible_devices()
    if entries is None:
        return gpus
    indices: list[int] = []
    for index in map(_index_of, entries):
        if index is None or index >= len(gpus):
            break
        if index in indices:
            return []
        indices.append(index)
    return [gpus[index] for index in indices]


def _index_of(entry: str) -> int | None:
    """An entry is a GPU's number, or enough of its UUID to tell it from the others."""
    if entry.isdecimal():
        return int(entry)
    uuids = _nvidia_smi("uuid") if entry.startswith("GPU-") else []
    matches = [index for index, uuid in enumerate(uuids) if uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _bytes(mebibytes: str) -> int | None:
    count = _number(mebibytes)
    return None if count is None else count * MIB


def _number(text: str) -> int | None:
    """Returns 86 for 8.6 or sm_86, and None for nvidia-smi's [N/A]."""
    digits = re.sub(r"\D", "", text)
    return int(digits) if digits else None
