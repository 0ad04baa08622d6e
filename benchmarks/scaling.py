"""Times the CPU engine from one thread to all, on four random layers of Qwen3.6-27B's widths.

python benchmarks/scaling.py
"""

import argparse
import json
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from random_weights import random_model
from shapes import SHAPES, Config, four_layers, narrow
from stopwatch import Stopwatch

from lucebox import machine
from lucebox.engine import Cpu
from lucebox.settings import Settings

CHUNK = 256
DECODE_STEPS = 12
PREFILL_RUNS = 3


class Rates(NamedTuple):
    """Both are in tokens a second."""

    prefill: float
    decode: float


def thread_counts(cores: int) -> list[int]:
    powers_of_two = [1 << power for power in range(cores.bit_length())]
    return sorted({*powers_of_two, cores})


def measure(threads: int, config: Config) -> Rates:
    context = Stopwatch.context_for(CHUNK, CHUNK, DECODE_STEPS)
    settings = Settings(quant="q4_k", max_ctx=context, chunk=CHUNK)
    with (
        closing(random_model(config, Cpu(threads), settings)) as model,
        closing(Stopwatch(model, settings, DECODE_STEPS)) as stopwatch,
    ):
        prefill_seconds = stopwatch.prefill(CHUNK, PREFILL_RUNS)
        return Rates(CHUNK / prefill_seconds, 1 / stopwatch.decode(CHUNK))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--narrow", action="store_true", help="a tiny model, to try the script")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    args = parser.parse_args(argv)
    config = narrow(SHAPES["27b"]) if args.narrow else four_layers(SHAPES["27b"])

    one_thread = measure(1, config)
    figures = {}
    for threads in thread_counts(machine.usable_cores()):
        rates = one_thread if threads == 1 else measure(threads, config)
        figures[str(threads)] = {
            "prefill_tokens_per_s": round(rates.prefill, 1),
            "prefill_speedup": round(rates.prefill / one_thread.prefill, 2),
            "decode_tokens_per_s": round(rates.decode, 1),
            "decode_speedup": round(rates.decode / one_thread.decode, 2),
        }
        print(f"{threads:3} threads: {figures[str(threads)]}", flush=True)
    if args.out:
        with closing(Cpu(1)) as cpu:
            args.out.write_text(json.dumps({"kernels": cpu.kernels, "threads": figures}))


if __name__ == "__main__":
    main()
