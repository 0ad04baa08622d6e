"""The memory that a plan may use. It describes devices, and opens none."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lucebox.engine.gpus import GIB, OLDEST_SM, GpuInfo

CPU = "cpu"
UNIFIED_SHARE = 0.9  # of the system's free memory, which a GPU that shares it takes all at once
UNKNOWN_GPU_BYTES = 8 * GIB  # assumed of a GPU that does not tell its size


class GpuRoom(NamedTuple):
    name: str  # such as cuda:0
    free: int
    is_unified: bool = False  # its memory is the system's


class Hardware(NamedTuple):
    """These are the usable GPUs, and the free bytes of RAM."""

    gpus: list[GpuRoom]
    ram: int

    def plus(self, extra: Mapping[str, int]) -> "Hardware":
        """Adds bytes by device. A GPU with unified memory gets those of the CPU."""
        gpus = [
            gpu._replace(free=gpu.free + extra.get(CPU if gpu.is_unified else gpu.name, 0))
            for gpu in self.gpus
        ]
        return Hardware(gpus, self.ram + extra.get(CPU, 0))


def gpu_index(name: str) -> int:
    return int(name.removeprefix("cuda:"))


def is_supported(gpu: GpuInfo) -> bool:
    return gpu.sm is None or gpu.sm >= OLDEST_SM


def best_gpu(gpus: Sequence[GpuInfo], free_system_memory: int) -> int:
    """Returns the index of the GPU that `serve` and `configure` try first, of at least one.

    A supported GPU beats one that is too old, then more free memory wins, then the lower index.
    """

    def rank(index: int) -> tuple[bool, int]:
        return is_supported(gpus[index]), free_gpu_memory(gpus[index], free_system_memory)

    return max(range(len(gpus)), key=rank)


def free_gpu_memory(gpu: GpuInfo, free_system_memory: int) -> int:
    """Returns the bytes to expect of a GPU that is not open yet."""
    if gpu.unified:
        return int(free_system_memory * UNIFIED_SHARE)
    return gpu.room if gpu.memory else UNKNOWN_GPU_BYTES
