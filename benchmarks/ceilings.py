"""Runs engine_c/cuda/probes/ceilings.cu, which times what bounds a step on a GPU."""

import json
import subprocess
from pathlib import Path
from typing import Any

from lucebox.loader.hardware import gpu_index


def measure_ceilings(program: Path, device: str, size: int, launches: int) -> dict[str, Any]:
    """Times a read of `size` bytes, a copy across the bus, and a graph of empty kernels."""
    argv = [str(program), str(gpu_index(device)), str(size), str(launches)]
    ceilings: dict[str, Any] = json.loads(subprocess.check_output(argv))
    return ceilings
