"""Times random weights of a real model's shape on a GPU, in the Q4_K_M mix, beside their ceilings.

    python benchmarks/gpu.py cuda:0 --shape 35b-a3b
    python benchmarks/gpu.py --count

It needs no download, and `--count` needs no GPU. `make gpu-check` adds the baselines;
docs/gpu-check.md has the method.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from ceilings import measure_ceilings
from goals import describe, standings
from launch_counts import count_launches
from random_weights import largest_model
from shapes import SHAPES, Config, narrow
from step_profile import milliseconds, profile_of
from stopwatch import Stopwatch

from lucebox.bench.engine import bytes_read
from lucebox.engine import Gpu, Sampling
from lucebox.engine.tuning import time_knobs
from lucebox.loader.devices import open_device
from lucebox.loader.model import Model
from lucebox.settings import Settings

Json = dict[str, Any]

DEFAULT_SHAPE = "27b"
VERIFIED_ROWS = (8, 16, 23, 32)  # The default draft tree has 23 rows.
PROFILED_DRAFT_ROWS = 16
MASK_WORD_BITS = 32
EVERY_OTHER_TOKEN = b"\x55\x55\x55\x55"  # This is one word of a token mask.
SAMPLERS = {
    "greedy": Sampling(),
    "top-k and top-p": Sampling(0.7, top_k=20, top_p=0.95),
    "top-p": Sampling(1.0, top_p=0.95),
    "min-p": Sampling(1.0, min_p=0.05),
    "temperature alone": Sampling(1.0),
    "penalties": Sampling(0.7, top_k=20, repetition_penalty=1.1, presence_penalty=1.5),
    "20 logprobs": Sampling(logprobs=20),
}


class Workload(NamedTuple):
    depths: tuple[int, ...]
    chunk: int
    decode_steps: int
    prefill_runs: int


FULL = Workload((512, 32768, 131072), chunk=512, decode_steps=20, prefill_runs=3)
NARROW = Workload((128, 320), chunk=128, decode_steps=1, prefill_runs=1)


def measure(config: Config, device_name: str, workload: Workload, results: Json) -> None:
    """Fills `results` as it goes, so that a late failure keeps the earlier figures."""
    context = Stopwatch.context_for(max(workload.depths), workload.chunk, workload.decode_steps)
    settings = Settings(quant="q4_k", max_ctx=context, chunk=workload.chunk)
    device = open_device(device_name, settings)
    with closing(largest_model(config, device, settings)) as model:
        results["layers"] = model.config.num_hidden_layers
        results["cache_types"] = [str(kv_type) for kv_type in model.plan.limits.kv_types]
        if isinstance(device, Gpu):
            results["card"] = device.product
            began = time.perf_counter()
            results["tuning"] = asdict(time_knobs(device, model.program))
            results["tuning"]["seconds"] = round(time.perf_counter() - began, 1)
        with closing(Stopwatch(model, settings, workload.decode_steps)) as stopwatch:
            _time_steps(model, stopwatch, workload, results)


def _time_steps(model: Model, stopwatch: Stopwatch, workload: Workload, results: Json) -> None:
    for depth in workload.depths:
        results["depths"][str(depth)] = _rates(model, stopwatch, depth, workload)

    first_depth = workload.depths[0]
    sampler_ms = results["sampler_step_ms"]
    for name, sampling in SAMPLERS.items():
        sampler_ms[name] = milliseconds(stopwatch.decode(first_depth, sampling))
    mask = EVERY_OTHER_TOKEN * math.ceil(model.config.vocab_size / MASK_WORD_BITS)
    sampler_ms["grammar mask"] = milliseconds(stopwatch.decode(first_depth, mask=mask))

    for depth in workload.depths:
        profiles = _profiles(model, stopwatch, depth, workload.chunk)
        results["depths"][str(depth)]["steps"] = profiles


def _rates(model: Model, stopwatch: Stopwatch, depth: int, workload: Workload) -> Json:
    tensors = {tensor.name: tensor for tensor in model.plan.tensors}
    token_bytes = sum(bytes_read(model, tensors, op, depth) for op in model.program.graph.ops)
    decode_seconds = stopwatch.decode(depth)
    verify_ms = {}
    verify_over_decode = {}
    for rows in VERIFIED_ROWS:
        seconds = stopwatch.verify(depth, rows)
        verify_ms[str(rows)] = milliseconds(seconds)
        verify_over_decode[str(rows)] = round(seconds / decode_seconds, 2)
    prefill_seconds = stopwatch.prefill(depth, workload.prefill_runs)
    return {
        "prefill_tokens_per_s": round(workload.chunk / prefill_seconds, 1),
        "decode_tokens_per_s": round(1 / decode_seconds, 2),
        "decode_gb": token_bytes / 1e9,
        "verify_ms": verify_ms,
        "verify_over_decode": verify_over_decode,
        "steps": {},
    }


def _profiles(model: Model, stopwatch: Stopwatch, depth: int, chunk: int) -> Json:
    def profile(rows: int, drafts: bool = False) -> Json:
        launches = stopwatch.launches(depth, rows, drafts)
        outputs = rows if drafts else 1
        return profile_of(model, launches, rows, outputs, depth)

    return {
        "decode": profile(1),
        "verify": profile(PROFILED_DRAFT_ROWS, drafts=True),
        "prefill": profile(chunk),
    }


def add_ceilings(results: Json, program: Path, device: str) -> None:
    """Times a kernel that only reads, and a graph of as many empty kernels as a decode step has."""
    first_depth = next(iter(results["depths"].values()))
    token_bytes = int(first_depth["decode_gb"] * 1e9)
    launches = first_depth["steps"]["decode"]["launches"]
    ceilings = measure_ceilings(program, device, token_bytes, launches)
    results["ceilings"] = ceilings
    sm_clocks_per_s = ceilings["multiprocessors"] * ceilings["clock_mhz"] * 1e6
    for figures in results["depths"].values():
        gb_per_s = figures["decode_gb"] * figures["decode_tokens_per_s"]
        figures["decode_share_of_read"] = round(gb_per_s / ceilings["read_gb_per_s"], 3)
        figures["decode_bytes_per_sm_clock"] = round(gb_per_s * 1e9 / sm_clocks_per_s, 2)


def add_torch(results: Json, python: str, device: str) -> None:
    """PyTorch runs in its own environment, whose packages may clash with ours."""
    steps = _profiled_steps(results)
    script = Path(__file__).with_name("torch_baselines.py")
    output = _json_from([python, str(script), device], [step["work"] for step in steps])
    results["torch"] = output["torch"]
    for step, baselines in zip(steps, output["steps"], strict=True):
        step.update(baselines)


def _profiled_steps(results: Json) -> list[Json]:
    return [step for figures in results["depths"].values() for step in figures["steps"].values()]


def _json_from(command: list[str], stdin: object) -> Any:
    output = subprocess.run(
        command, input=json.dumps(stdin), stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(output.stdout)


def print_figures(results: Json) -> None:
    if tuning := results.get("tuning"):
        chosen = [f"{knob} {candidate}" for knob, candidate in tuning["chosen"].items()]
        print(f"tuned in {tuning['seconds']} s: {', '.join(chosen)}")
    for depth, figures in results["depths"].items():
        prefill = f"prefill {figures['prefill_tokens_per_s']:.0f} tokens/s"
        decode = f"decode {figures['decode_tokens_per_s']:.1f}"
        if "decode_share_of_read" in figures:
            decode += f" ({figures['decode_share_of_read']:.0%} of a plain read)"
        ratios = [f"{rows} rows {ratio}x" for rows, ratio in figures["verify_over_decode"].items()]
        print(f"depth {depth:>6}: {prefill}, {decode}, verify {', '.join(ratios)}")
    samplers = [f"{name} {ms}" for name, ms in results["sampler_step_ms"].items()]
    print("ms a step:", ", ".join(samplers))
    for standing in results["goals"]:
        print(describe(standing))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("device", nargs="?", help="such as cuda:0")
    action.add_argument("--count", action="store_true", help="print the launches in each step")
    parser.add_argument(
        "--shape", choices=SHAPES, help=f"by default {DEFAULT_SHAPE}, or all for --count"
    )
    parser.add_argument("--layers", type=int, help="by default, all that fit")
    parser.add_argument("--narrow", action="store_true", help="a tiny model, for the emulator")
    parser.add_argument("--ceilings", type=Path, help="the program that `make ceilings` builds")
    parser.add_argument("--torch", metavar="PYTHON", help="a Python that has PyTorch")
    parser.add_argument("--torch-device", help="by default, the device that is timed")
    parser.add_argument("--out", type=Path, help="a JSON file for all the figures")
    args = parser.parse_args(argv)
    if not args.count:
        _time(args)
        return
    if args.ceilings or args.torch or args.torch_device or args.out:
        parser.error("--count takes only --shape, --layers and --narrow")
    shapes = [args.shape] if args.shape else SHAPES
    print(json.dumps(count_launches({shape: _config(shape, args) for shape in shapes})))


def _config(shape: str, args: argparse.Namespace) -> Config:
    config = narrow(SHAPES[shape]) if args.narrow else SHAPES[shape]
    if args.layers:
        config = config | {"num_hidden_layers": args.layers}
    return config


def _time(args: argparse.Namespace) -> None:
    shape = args.shape or DEFAULT_SHAPE
    results: Json = {"layers": 0, "cache_types": [], "depths": {}, "sampler_step_ms": {}}
    try:
        measure(_config(shape, args), args.device, NARROW if args.narrow else FULL, results)
        if args.ceilings:
            add_ceilings(results, args.ceilings, args.device)
        if args.torch:
            add_torch(results, args.torch, args.torch_device or args.device)
    finally:
        # Whatever fails, the figures so far are kept.
        for step in _profiled_steps(results):
            del step["work"]
        results["goals"] = [] if args.narrow else standings(shape, results)
        print(f"{shape}, {results['layers']} layers, cached as {results['cache_types']}")
        print_figures(results)
        if args.out:
            args.out.write_text(json.dumps(results))
    if "tuning" in results and not results["tuning"]["is_sound"]:
        sys.exit("the fastest kernels gave wrong bits, so the plain ones were timed")


if __name__ == "__main__":
    main()
