"""Facts as `lucebox check --json` gives them, written from the cards' published sizes."""

from lucebox.host.facts import GIB, MIB, Facts, Gpu


def card(name, sm, mebibytes, used=400):
    return Gpu(name=name, sm=sm, memory=mebibytes * MIB, free=(mebibytes - used) * MIB)


def machine(*gpus, memory=64, **rest):
    sizes = {"memory": memory * GIB, "free_memory": int(0.9 * memory * GIB), "free_disk": 500 * GIB}
    host = {"driver": "580.65", "systemd": True, "docker": "28.2.2", "toolkit": "runtime"}
    return Facts(cpu="x86-64", kernels=["avx2"], cores=8, gpus=list(gpus), **sizes | host | rest)


MACHINES = {
    "3090": machine(card("RTX 3090", 86, 24576)),
    "5090": machine(card("RTX 5090", 120, 32607)),
    "4070": machine(card("RTX 4070", 89, 12282)),
    "wsl": machine(card("RTX 3090", 86, 24576, used=1500), memory=16, wsl=True),
    "two": machine(card("RTX 3060", 86, 12288), card("RTX 4090", 89, 24564)),
    "none": machine(memory=16),
    "small": machine(memory=2),
}
