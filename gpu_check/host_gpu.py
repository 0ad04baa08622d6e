"""Finds the GPU and builds the back end for it, just as the daemon does. Its last line is JSON.

python -m gpu_check.host_gpu describe|build GPU
"""

import json
import sys
from pathlib import Path
from typing import Any

from gpu_check import WORK
from lucebox.engine.cuda import library_for, usable_sm
from lucebox.engine.gpus import Driver, find_gpus
from lucebox.engine.nvcc import choose_compiler
from lucebox.errors import LuceboxError
from lucebox.host.facts import Facts, probe


def describe(gpu: str) -> dict[str, Any]:
    facts = probe(Path.cwd())
    host = facts.model_dump(include={"cpu", "cores", "kernels", "memory", "wsl"})
    if gpu == "emulated":
        return host | {"card": {"name": "the emulator"}, "other_gpu": None}
    sm = usable_sm(find_gpus(), int(gpu))
    nvcc = choose_compiler(facts.compilers, sm, Driver(facts.driver, facts.cuda))
    return host | {
        "card": facts.gpus[int(gpu)].model_dump(),
        "other_gpu": _other_gpu(facts, int(gpu)),
        "driver": facts.driver,
        "nvcc": nvcc.version,
        "architecture": nvcc.architecture_for(sm),
        "paths": {"nvcc": str(nvcc.path), "libraries": str(nvcc.libraries)},
    }


def _other_gpu(facts: Facts, index: int) -> int | None:
    """Returns the freest other GPU that can run this one's kernels, for a split over both."""
    oldest = facts.gpus[index].sm or 0
    others = [i for i, gpu in enumerate(facts.gpus) if i != index and (gpu.sm or 0) >= oldest]
    return max(others, key=lambda i: facts.gpus[i].free or 0, default=None)


def build(gpu: str) -> str:
    return str(library_for(find_gpus(), int(gpu), WORK / "cuda"))


if __name__ == "__main__":
    action, gpu = sys.argv[1:]
    try:
        print(json.dumps(describe(gpu) if action == "describe" else build(gpu)))
    except LuceboxError as error:
        sys.exit(str(error))
