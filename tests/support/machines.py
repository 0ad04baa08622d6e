"""These are facts as `lucebox check --json` gives them, written from GPUs' published sizes."""

from pathlib import Path

from lucebox.engine.gpus import GIB, MIB, GpuInfo
from lucebox.engine.nvcc import Nvcc
from lucebox.host.facts import Facts

NVCC_12 = Nvcc(Path("/usr/bin/nvcc"), "12.0.140", (50, 61, 75, 80, 86, 87, 89, 90))
NVCC_13 = Nvcc(Path("/opt/nvcc"), "13.0.88", (75, 80, 86, 87, 89, 90, 100, 110, 103, 120, 121))


def card(name, sm, mebibytes, used=400):
    return GpuInfo(name=name, sm=sm, memory=mebibytes * MIB, free=(mebibytes - used) * MIB)


def machine(*gpus, memory=64, **rest):
    sizes = {"memory": memory * GIB, "free_memory": int(0.9 * memory * GIB), "free_disk": 500 * GIB}
    cuda = {"driver": "580.65", "cuda": 13, "compilers": [NVCC_13]}
    host = {"systemd": True, "docker": "28.2.2", "toolkit": "runtime"}
    facts = sizes | cuda | host | rest
    return Facts(cpu="x86-64", kernels=["avx2"], cores=8, gpus=list(gpus), **facts)


def desktop(*cards, ram):
    """Takes the cards' and the RAM's GB. The desktop's own programs have taken some of each."""
    free = {16: 13e9, 32: 27e9, 64: 58e9}[ram]
    gpus = [card(f"{size} GB", 86, 1024 * size) for size in cards]
    return machine(*gpus, memory=ram, free_memory=int(free))


GB10 = GpuInfo(name="GB10", sm=121, memory=120 * GIB, free=108 * GIB, unified=True)
MACHINES = {
    "3090": machine(card("RTX 3090", 86, 24576)),
    "5090": machine(card("RTX 5090", 120, 32607)),
    "4070": machine(card("RTX 4070", 89, 12282)),
    "wsl": machine(card("RTX 3090", 86, 24576, used=1500), memory=16, wsl=True),
    "two": machine(card("RTX 3060", 86, 12288), card("RTX 4090", 89, 24564)),
    "spark": machine(GB10, memory=120),
    "none": machine(memory=16),
    "small": machine(memory=2),
}
