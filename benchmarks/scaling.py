"""Times the CPU engine from one thread to all, on four random layers of Qwen3.6-27B's widths.

python benchmarks/scaling.py
"""

import argparse
import gc
import json
from pathlib import Path

from random_weights import random_model
from shapes import SHAPES, Config, four_layers, narrow
from stopwatch import Stopwatch

from lucebox import machine
from lucebox.engine import Device
from lucebox.settings import Settings

CHUNK, STEPS, PREFILLS = 256, 12, 3


def thread_counts(cores: int) -> list[int]:
    return sorted({cores, *(1 << power for power in range(cores.bit_length()))})


def seconds_with(threads: int, config: Config) -> tuple[float, float]:
    """Returns the time of a token in a prefill, and that of a decoded one."""
    context = Stopwatch.context_for(CHUNK, CHUNK, STEPS)
    settings = Settings(quant="q4_k", max_ctx=context, chunk=CHUNK)
    watch = Stopwatch(random_model(config, Device(threads), settings), settings, STEPS)
    try:
        return watch.prefill(CHUNK, PREFILLS) / CHUNK, watch.decode(CHUNK)
    finally:
        watch.close()


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--narrow", action="store_true", help="a tiny model, to try the script")
    parser.add_argument("--out", type=Path, help="for the figures, as JSON")
    args = parser.parse_args(words)
    config = (narrow if args.narrow else four_layers)(SHAPES["27b"])

    times: dict[int, tuple[float, float]] = {}
    figures = {}
    for threads in thread_counts(machine.usable_cores()):
        prefill, decode = times[threads] = seconds_with(threads, config)
        gc.collect()  # its weights and threads
        figures[str(threads)] = {
            "prefill_tokens_per_s": round(1 / prefill, 1),
            "prefill_speedup": round(times[1][0] / prefill, 2),
            "decode_tokens_per_s": round(1 / decode, 1),
            "decode_speedup": round(times[1][1] / decode, 2),
        }
        print(f"{threads:3} threads: {figures[str(threads)]}", flush=True)
    if args.out:
        args.out.write_text(json.dumps({"kernels": Device(1).kernels, "threads": figures}))


if __name__ == "__main__":
    main()
