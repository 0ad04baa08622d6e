"""Measures what versus.py compares the daemon with: llama.cpp, and the memory's read bandwidth."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from probes import Samples

from lucebox.bench.engine import DECODE_TOKENS, PREFILL_TOKENS

PEER_SCRIPT = Path(__file__).with_name("peer.py")
BANDWIDTH_SOURCE = Path(__file__).with_name("read_bandwidth.c")


def script_rates(
    python: str, script: Path | None, model: Path, depth: int, threads: int
) -> Samples:
    """Returns the tokens a second that peer.py, or a script of the user's own, prints."""
    argv: list[str | Path] = [python, script or PEER_SCRIPT, model]
    argv += [f"--depth={depth}", f"--threads={threads}"]
    if script:
        argv.append("--runs=1")
    rates = json.loads(subprocess.check_output(argv))
    return {"peer prefill": rates["prefill"], "peer decode": rates["decode"]}


def llama_bench_rates(program: str, model: Path, depth: int, threads: int) -> Samples:
    return _bench_rates("peer", program, model, threads, {"--n-depth": depth})


def ik_bench_rates(program: str, model: Path, threads: int) -> Samples:
    """Runs ik_llama.cpp with and without its repacking, since each is faster for some types."""
    runs = [_bench_rates("ik", program, model, threads, {"--run-time-repack": on}) for on in (0, 1)]
    return {name: max(rates[name] for rates in runs) for name in runs[0]}


def _bench_rates(
    label: str, program: str, model: Path, threads: int, extra_options: dict[str, int]
) -> Samples:
    """Returns the tokens a second of one run of `llama-bench` on the CPU."""
    options = {
        **extra_options,
        "--model": model,
        "--threads": threads,
        "--n-prompt": PREFILL_TOKENS,
        "--n-gen": DECODE_TOKENS,
        "--n-gpu-layers": 0,
        "--flash-attn": 1,
        "--repetitions": 1,
        "--output": "json",
    }
    argv = [program]
    for flag, value in options.items():
        argv += [flag, str(value)]
    # A GPU build would run a prefill's products on the GPU, even with no layer placed there.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    rates = {}
    for test in json.loads(subprocess.check_output(argv, env=environment)):
        name = f"{label} prefill" if test["n_prompt"] else f"{label} decode"
        rates[name] = test["avg_ts"]
    return rates


def read_bandwidth(program: Path | None, threads: int) -> Samples:
    """Returns the best rate that read_bandwidth.c, or a program of the user's own, prints."""
    if program:
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        output = subprocess.check_output([program.resolve()], env=environment, text=True)
    else:
        output = _run_bandwidth_probe(threads)
    rates = [float(rate) for rate in re.findall(r"([\d.]+) GB/s", output)]
    return {"roofline GB/s": max(rates)}


def _run_bandwidth_probe(threads: int) -> str:
    compiler = shlex.split(os.getenv("CC", "cc"))
    with TemporaryDirectory() as folder:
        probe = Path(folder, "read_bandwidth")
        flags = ["-O2", "-march=native", "-pthread"]
        subprocess.run([*compiler, *flags, BANDWIDTH_SOURCE, "-o", probe], check=True)
        return subprocess.check_output([probe, str(threads)], text=True)
