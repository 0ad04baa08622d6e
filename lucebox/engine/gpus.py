"""The NVIDIA GPUs that this process may use, numbered as `cuda:N` means them."""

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

MIB, GIB = 1 << 20, 1 << 30
OLDEST_SM = 75
OLDEST_DRIVERS = {12: 525, 13: 580}  # by the major version of CUDA that they run
SMI_COLUMNS = "name,compute_cap,memory.total,memory.free,driver_version"  # as in facts.sh
SMI_SECONDS = 10
WSL_FOLDER = "/usr/lib/wsl/lib"  # has nvidia-smi, and is not on a service's PATH
INTEGRATED, CAPABILITY_MAJOR, CAPABILITY_MINOR = 18, 75, 76  # of CUdevice_attribute


class GpuInfo(BaseModel):
    """Whatever could not be found out is None."""

    model_config = ConfigDict(frozen=True)

    name: str
    sm: int | None = None  # the compute capability: 8.6 is 86
    memory: int | None = None  # bytes
    free: int | None = None
    unified: bool = False  # it has no memory of its own and takes the system's, as a DGX Spark does

    @property
    def gigabytes(self) -> int | None:
        """The size on the box: a 12 GB card reports a little less."""
        return round(self.memory / GIB) if self.memory else None

    @property
    def room(self) -> int:
        """The bytes that are free, as far as is known."""
        return (self.memory or 0) if self.free is None else self.free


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
        """A driver of unknown age gets the benefit of the doubt."""
        return self.cuda is None or self.cuda >= cuda


class GpuInventory(NamedTuple):
    cards: list[GpuInfo]
    driver: Driver


class _Stated(StatedFacts):
    gpus: str = ""  # nvidia-smi's rows between semicolons, from the host of a container
    gpu_vendor: str = "nvidia"
    gpu_name: str | None = None
    gpu_count: NonNegativeInt | None = None
    gpu_sm: str = ""
    vram_gb: PositiveFloat | None = None
    driver_version: str | None = None
    driver_major: str | None = None


def find_gpus() -> GpuInventory:
    """Asks CUDA's driver, or nvidia-smi where that does not answer. Stated facts beat both."""
    stated = _Stated.read()
    if stated.gpu_vendor.lower() != "nvidia" or stated.gpu_count == 0:
        return GpuInventory([], Driver())
    rows = stated.gpus.split(";") if stated.gpus else None
    cards, driver = _from_driver() or _from_nvidia_smi(rows or _nvidia_smi(SMI_COLUMNS))
    if version := stated.driver_version or stated.driver_major:
        driver = Driver.of_version(version)
    if stated.gpu_name or stated.vram_gb:
        if stated.gpu_count or not cards:
            unseen = GpuInfo(name="GPU", sm=next((card.sm for card in cards), None))
            cards = _visible([unseen] * (stated.gpu_count or 1))
        cards = [_restated(card, stated) for card in cards]
    return GpuInventory(cards, driver)


def _restated(card: GpuInfo, stated: _Stated) -> GpuInfo:
    changes = {"name": stated.gpu_name or card.name, "sm": _number(stated.gpu_sm) or card.sm}
    if stated.vram_gb:
        changes |= {"memory": int(stated.vram_gb * GIB), "free": None, "unified": False}
    return card.model_copy(update=changes)


def _from_driver() -> GpuInventory | None:
    """The driver applies CUDA_VISIBLE_DEVICES itself."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # which is nvidia-smi's
    # A driver that lacks one of these functions is far too old to serve.
    with suppress(OSError, AttributeError):
        libcuda = ctypes.CDLL("libcuda.so.1")
        count, cuda_version = ctypes.c_int(), ctypes.c_int()
        if libcuda.cuInit(0) or libcuda.cuDeviceGetCount(ctypes.byref(count)):
            return None
        libcuda.cuDriverGetVersion(ctypes.byref(cuda_version))  # 13.0 is 13000
        cards = [_describe(libcuda, index) for index in range(count.value)]
        return GpuInventory(cards, Driver(_driver_version(), cuda_version.value // 1000))
    return None


def _describe(libcuda: Any, index: int) -> GpuInfo:
    device, memory = ctypes.c_int(), ctypes.c_size_t()
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    libcuda.cuDeviceGet(ctypes.byref(device), index)
    libcuda.cuDeviceGetName(name, len(name), device)
    libcuda.cuDeviceGetUuid(uuid, device)
    libcuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        libcuda.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    free = _free_bytes(f"GPU-{UUID(bytes=uuid.raw)}")
    return GpuInfo(
        name=name.value.decode(errors="replace"),
        sm=10 * attribute(CAPABILITY_MAJOR) + attribute(CAPABILITY_MINOR),
        memory=memory.value,
        free=free and min(free, memory.value),  # NVML may answer for the whole of a divided card
        unified=bool(attribute(INTEGRATED)),
    )


def _free_bytes(uuid: str) -> int | None:
    """NVML tells this without a context, which would take memory on every card."""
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
    cards, version = [], None
    for cells in (row.rsplit(", ", 4) for row in rows):
        if len(cells) == 5:
            name, capability, total, free, version = cells
            sm = _number(capability)
            unified = sm is not None and total in ("[N/A]", "[Not Supported]")
            cards.append(
                GpuInfo(name=name, sm=sm, memory=_bytes(total), free=_bytes(free), unified=unified)
            )
    return GpuInventory(_visible(cards), Driver.of_version(version))


def _nvidia_smi(columns: str) -> list[str]:
    if program := shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=WSL_FOLDER):
        words = [program, "--format=csv,noheader,nounits", f"--query-gpu={columns}"]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                words, capture_output=True, text=True, timeout=SMI_SECONDS, check=True
            ).stdout.splitlines()
    return []


def _visible(cards: list[GpuInfo]) -> list[GpuInfo]:
    """Applies CUDA_VISIBLE_DEVICES as CUDA does: the list ends at an entry that names no card."""
    entries = cuda_visible_devices()
    if entries is None:
        return cards
    indices: list[int] = []
    for index in map(_index_of, entries):
        if index is None or index >= len(cards):
            break
        if index in indices:
            return []
        indices.append(index)
    return [cards[index] for index in indices]


def _index_of(entry: str) -> int | None:
    """An entry is a card's number, or enough of its UUID to tell it from the others."""
    if entry.isdecimal():
        return int(entry)
    uuids = _nvidia_smi("uuid") if entry.startswith("GPU-") else []
    matches = [index for index, uuid in enumerate(uuids) if uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _bytes(mebibytes: str) -> int | None:
    count = _number(mebibytes)
    return None if count is None else count * MIB


def _number(text: str) -> int | None:
    """8.6 and sm_86 are 86. nvidia-smi says [N/A] for what it cannot tell."""
    digits = re.sub(r"\D", "", text)
    return int(digits) if digits else None
