"""Times random weights of a real model's shape on a GPU, in the Q4_K_M mix, beside their ceilings.

    python benchmarks/gpu.py cuda:0 --shape 35b-a3b

It needs no download. `make gpu-check` adds the baselines; docs/gpu-check.md has the method.
"""

import argparse
import gc
import json
import subprocess
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from random_weights import random_model
from shapes import LAYER_PERIOD, SHAPES, Config, narrow
from stopwatch import Stopwatch

from lucebox.bench.engine import bytes_read
from lucebox.bench.ops import kind_of
from lucebox.engine import Device, Sampling
from lucebox.engine.native import lib
from lucebox.engine.program import Launch
from lucebox.loader.model import Model
from lucebox.loader.placement import open_device
from lucebox.loader.plan import TooBigError
from lucebox.settings import Settings

Json = dict[str, Any]

VERIFIED_ROWS = (8, 16, 23, 32)  # 23 is the default tree
PROFILED_DRAFT_ROWS = 16
PRODUCT_KERNELS = ("deep", "wide")
SAMPLERS = {
    "greedy": Sampling(),
    "top-k and top-p": Sampling(0.7, top_k=20, top_p=0.95),
    "top-p": Sampling(1.0, top_p=0.95),
    "min-p": Sampling(1.0, min_p=0.05),
    "temperature alone": Sampling(1.0),
    "penalties": Sampling(0.7, top_k=20, repetition_penalty=1.1, presence_penalty=1.5),
    "20 logprobs": Sampling(logprobs=20),
}


class Sizes(NamedTuple):
    depths: tuple[int, ...]
    chunk: int
    steps: int  # that are timed for each figure of decoding
    prefills: int


FULL = Sizes((512, 32768, 131072), chunk=512, steps=20, prefills=3)
NARROW = Sizes((128, 320), chunk=128, steps=1, prefills=1)


def largest_model(config: Config, device: Device, settings: Settings) -> Model:
    """With as many of the layers as fit on the card."""
    while True:
        try:
            return random_model(config, device, settings)
        except TooBigError:
            if config["num_hidden_layers"] <= LAYER_PERIOD:
                raise
            config = config | {"num_hidden_layers": config["num_hidden_layers"] - LAYER_PERIOD}


def measure(config: Config, device: str, sizes: Sizes, results: Json) -> None:
    """Fills `results` as it goes, so that a late failure keeps the earlier figures."""
    context = Stopwatch.context_for(max(sizes.depths), sizes.chunk, sizes.steps)
    settings = Settings(quant="q4_k", max_ctx=context, chunk=sizes.chunk)
    model = largest_model(config, open_device(device, settings), settings)
    results["layers"] = model.config.num_hidden_layers
    results["cache_types"] = [str(kind) for kind in model.plan.limits.kv_types]
    with closing(Stopwatch(model, settings, sizes.steps)) as watch:
        for depth in sizes.depths:
            results["depths"][str(depth)] = _rates(model, watch, depth, sizes)
        shallow, samplers = sizes.depths[0], results["sampler_step_ms"]
        for name, sampling in SAMPLERS.items():
            samplers[name] = _ms(watch.decode(shallow, sampling))
        every_other_token = b"\x55" * (4 * -(-model.config.vocab_size // 32))
        samplers["grammar mask"] = _ms(watch.decode(shallow, mask=every_other_token))
        for depth in sizes.depths:
            results["depths"][str(depth)]["steps"] = _profiles(model, watch, depth, sizes.chunk)


def _rates(model: Model, watch: Stopwatch, depth: int, sizes: Sizes) -> Json:
    tensors = {tensor.name: tensor for tensor in model.plan.tensors}
    read = sum(bytes_read(model, tensors, op, depth) for op in model.program.graph.ops)
    decode = watch.decode(depth)
    verify = {rows: watch.verify(depth, rows) for rows in VERIFIED_ROWS}
    return {
        "prefill_tokens_per_s": round(sizes.chunk / watch.prefill(depth, sizes.prefills), 1),
        "decode_tokens_per_s": round(1 / decode, 2),
        "decode_gb": read / 1e9,
        "verify_ms": {str(rows): _ms(seconds) for rows, seconds in verify.items()},
        "verify_over_decode": {str(rows): round(s / decode, 2) for rows, s in verify.items()},
        "steps": {},
    }


def _profiles(model: Model, watch: Stopwatch, depth: int, chunk: int) -> Json:
    def profile(rows: int, drafts: bool = False) -> Json:
        launches = watch.launches(depth, rows, drafts)
        return profile_of(model, launches, rows, rows if drafts else 1, depth)

    return {
        "decode": profile(1),
        "verify": profile(PROFILED_DRAFT_ROWS, drafts=True),
        "prefill": profile(chunk),
    }


def profile_of(model: Model, launches: list[Launch], rows: int, outputs: int, depth: int) -> Json:
    """Where a step's time goes, by kernel, and the work that a library would do in its place."""
    kernels = defaultdict(list)
    for launch in launches:
        kernels[f"{kind_of(launch.op)}/{launch.kernel}"].append(launch.seconds)
    total = sum(launch.seconds for launch in launches)
    dearest_first = sorted(kernels.items(), key=lambda pair: -sum(pair[1]))
    return {
        "launches": len(launches),
        "ms": _ms(total),
        "products_ms": _ms(sum(x.seconds for x in launches if x.kernel in PRODUCT_KERNELS)),
        "attention_ms": _ms(sum(x.seconds for x in launches if x.op.kind == lib.LB_ATTENTION)),
        "kernels": {
            kernel: {"launches": len(own), "ms": _ms(sum(own)), "share": round(sum(own) / total, 3)}
            for kernel, own in dearest_first
        },
        "work": {
            "products": _products(model, rows, outputs),
            "attention": _attention(model, rows, depth),
        },
    }


def _products(model: Model, rows: int, outputs: int) -> list[Json]:
    """Each is `count` times a batch of products of (rows, columns) and (columns, outputs)."""
    graph, config = model.program.graph, model.config
    found: Counter[tuple[int, ...]] = Counter()
    for op in graph.ops:
        matrices = [graph.tensors[name] for name in op.weights]
        if op.kind == lib.LB_EXPERTS:
            # Random routing leaves each expert out of all rows with this chance.
            idle = (1 - config.num_experts_per_tok / config.num_experts) ** rows
            used = round(config.num_experts * (1 - idle))
            each = round(rows * config.num_experts_per_tok / used)
            found.update((used, each, m.columns, m.rows // config.num_experts) for m in matrices)
        elif op.kind in (lib.LB_MATMUL, lib.LB_GLU):
            count = outputs if op.inputs[0].selected else rows
            found.update((1, count, m.columns, m.rows) for m in matrices)
    keys = "batch", "rows", "columns", "outputs", "count"
    return [dict(zip(keys, (*shape, count), strict=True)) for shape, count in found.items()]


def _attention(model: Model, rows: int, depth: int) -> Json:
    config = model.config
    return {
        "count": len(model.program.graph.caches),
        "heads": config.num_key_value_heads,
        "queries": rows * config.num_attention_heads // config.num_key_value_heads,
        "keys": depth + -(-rows // 2),  # as many as a row sees on average
        "head_dim": config.head_dim,
    }


def add_ceilings(results: Json, program: Path, device: str) -> None:
    """A kernel that only reads, and a graph of as many empty kernels as a decode step launches."""
    shallow = next(iter(results["depths"].values()))
    size, launches = int(shallow["decode_gb"] * 1e9), shallow["steps"]["decode"]["launches"]
    ceilings = _json_from([str(program), device.removeprefix("cuda:"), str(size), str(launches)])
    clocks = ceilings["multiprocessors"] * ceilings["clock_mhz"] * 1e6  # of all of them, a second
    results["ceilings"] = ceilings
    for figures in results["depths"].values():
        rate = figures["decode_gb"] * figures["decode_tokens_per_s"]
        figures["decode_share_of_read"] = round(rate / ceilings["read_gb_per_s"], 3)
        figures["decode_bytes_per_sm_clock"] = round(rate * 1e9 / clocks, 2)


def add_torch(results: Json, python: str, device: str) -> None:
    """PyTorch runs in its own environment, whose packages may clash with ours."""
    steps = [step for figures in results["depths"].values() for step in figures["steps"].values()]
    script = Path(__file__).with_name("torch_baselines.py")
    answer = _json_from([python, str(script), device], [step["work"] for step in steps])
    results["torch"] = answer["torch"]
    for step, baselines in zip(steps, answer["steps"], strict=True):
        step |= baselines


def _json_from(command: list[str], given: object = None) -> Any:
    output = subprocess.run(
        command, input=json.dumps(given), stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(output.stdout)


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)


def print_figures(results: Json) -> None:
    for depth, figures in results["depths"].items():
        share = figures.get("decode_share_of_read")
        ratios = ", ".join(f"{n} rows {x}x" for n, x in figures["verify_over_decode"].items())
        print(
            f"depth {depth:>6}: prefill {figures['prefill_tokens_per_s']:.0f} tokens/s, "
            f"decode {figures['decode_tokens_per_s']:.1f}"
            + (f" ({share:.0%} of a plain read)" if share is not None else "")
            + f", verify {ratios}"
        )
    print("ms a step:", ", ".join(f"{n} {ms}" for n, ms in results["sampler_step_ms"].items()))


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--shape", choices=SHAPES, default="27b")
    parser.add_argument("--layers", type=int, help="by default, all that fit")
    parser.add_argument("--narrow", action="store_true", help="a tiny model, for the emulator")
    parser.add_argument("--ceilings", type=Path, help="the program that `make ceilings` builds")
    parser.add_argument("--torch", metavar="PYTHON", help="one that has PyTorch")
    parser.add_argument("--torch-device", help="by default, the same")
    parser.add_argument("--out", type=Path, help="for all the figures, as JSON")
    args = parser.parse_args(words)
    config = narrow(SHAPES[args.shape]) if args.narrow else SHAPES[args.shape]
    if args.layers:
        config = config | {"num_hidden_layers": args.layers}

    results: Json = {"layers": 0, "cache_types": [], "depths": {}, "sampler_step_ms": {}}
    try:
        measure(config, args.device, NARROW if args.narrow else FULL, results)
        gc.collect()  # the baselines need the model's memory
        if args.ceilings:
            add_ceilings(results, args.ceilings, args.device)
        if args.torch:
            add_torch(results, args.torch, args.torch_device or args.device)
    finally:  # whatever fails, the figures so far are kept
        for figures in results["depths"].values():
            for step in figures["steps"].values():
                del step["work"]
        print(f"{args.shape}, {results['layers']} layers, cached as {results['cache_types']}")
        print_figures(results)
        if args.out:
            args.out.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
