"""Builds and runs tests/engine/pool_probe.c."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def build_probe(folder, *flags, compiler="cc"):
    sources = "tests/engine/pool_probe.c", "engine_c/core/common.c"
    options = "-O2", "-pthread", "-Iengine_c", "-Iengine_c/include", *flags
    subprocess.run([compiler, *options, *sources, "-o", folder / "probe"], check=True, cwd=ROOT)
    return folder / "probe"


def run_probe(command, scenario, threads, tasks):
    """Returns how often each task ran, and which worker ran it last."""
    argv = [*command, scenario, str(threads), str(tasks)]
    counts = list(map(int, subprocess.check_output(argv, timeout=120).split()))
    return counts[::2], counts[1::2]
