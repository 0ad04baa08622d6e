"""Times random weights of Qwen3.6-27B's real shape, in the Q4_K_M mix, against a GPU's bandwidth.

    python benchmarks/gpu.py cuda:0

It needs no download. A card with under 22 GB runs a share of the layers: see --layers.
"""

import argparse
import statistics
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pynvml

from lucebox.checkpoint.outline import Outline
from lucebox.checkpoint.quantize import quantized
from lucebox.engine import (
    NONE,
    Limits,
    Program,
    Row,
    Sampling,
    Sequence,
    Tensor,
    Weights,
    WeightType,
)
from lucebox.engine.native import lib
from lucebox.host.catalogue import QWEN_27B
from lucebox.models import describe
from lucebox.runtime.footprint import pages_for
from lucebox.runtime.placement import open_device
from lucebox.settings import load_settings

LEAST_SHARE, MOST_FOR_VERIFY, VERIFIED_ROWS, DISTINCT_ROWS = 0.85, 1.3, 16, 64


@cache
def random_rows(kind: WeightType, columns: int) -> bytes:
    values = np.random.default_rng(columns).standard_normal((DISTINCT_ROWS, columns)) / columns**0.5
    return Tensor.from_array("rows", values).converted(kind).read(range(DISTINCT_ROWS))


def filled(tensor: Tensor) -> Tensor:
    """A matrix repeats a few rows, which a GPU reads no faster. Vectors keep states finite."""
    if tensor.is_vector:
        return Tensor.from_array(tensor.name, np.full(tensor.columns, -0.5))

    kind = tensor.type if tensor.type.block > 1 else WeightType.F32

    def read(rows: range) -> bytes:
        data = random_rows(kind, tensor.columns) * (len(rows) // DISTINCT_ROWS + 1)
        return data[: len(rows) * kind.row_bytes(tensor.columns)]

    return replace(tensor, type=kind, read=read)


def step_seconds(device: str, config: dict, prompt: int, runs: int) -> tuple[dict[str, float], int]:
    """The median of each kind of step, and the bytes of weights that one reads."""
    graph = describe(Outline.of(Path("random"), config)).graph
    tensors = {t.name: filled(t) for t in quantized(graph.tensors.values(), "q4_k")}
    context = prompt + VERIFIED_ROWS
    weights = Weights(open_device(device, load_settings()), tensors.values())
    program = Program(
        graph, [weights], Limits(prompt, VERIFIED_ROWS, context, pages_for(context), 1)
    )
    sequence = Sequence(range(context), Sampling())
    sequence.pages.extend(range(pages_for(context)))

    def median(first: int, count: int, drafts: bool = False) -> float:
        rows = [
            Row(first + i, first + i, 0, i - 1 if i else NONE, drafts or i == count - 1, drafts)
            for i in range(count)
        ]
        times = []
        for _ in range(1 + runs):  # the first records a CUDA graph
            began = time.perf_counter()
            picks = program.step(rows, [sequence])
            times.append(time.perf_counter() - began)
            assert picks[-1].token != NONE, "the logits are not finite"
        return statistics.median(times[1:])

    seconds = {
        "prefill": median(0, prompt),
        "decode": median(prompt, 1),
        "verify": median(prompt, VERIFIED_ROWS, drafts=True),
    }
    names = [name for op in graph.ops if op.kind != lib.LB_EMBED for name in op.weights]
    return seconds, sum(tensors[name].nbytes for name in names)


def rated_bandwidth(index: int) -> float:
    """Two transfers a clock, over the whole bus."""
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    hertz = 1e6 * pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
    return 2 * hertz * pynvml.nvmlDeviceGetMemoryBusWidth(card) / 8


def main(words: list[str] | None = None, shape: dict = QWEN_27B) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--layers", type=int, default=shape["num_hidden_layers"])
    parser.add_argument("--prompt", type=int, default=512, help="tokens")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--bandwidth", type=float, help="in GB/s; by default, as NVML rates it")
    args = parser.parse_args(words)
    rated = args.bandwidth or rated_bandwidth(int(args.device.removeprefix("cuda:"))) / 1e9
    config = shape | {"num_hidden_layers": args.layers}
    seconds, size = step_seconds(args.device, config, args.prompt, args.runs)

    share, verify = size / 1e9 / seconds["decode"] / rated, seconds["verify"] / seconds["decode"]
    verdicts = {True: "met", False: "MISSED"}
    print(
        f"{args.layers} layers, {size / 1e9:.1f} GB a step, on {rated:.0f} GB/s\n"
        f"prefill  {args.prompt / seconds['prefill']:.0f} tokens/s\n"
        f"decode   {1 / seconds['decode']:.1f} tokens/s, {share:.0%} of the bandwidth "
        f"(at least {LEAST_SHARE:.0%}: {verdicts[share >= LEAST_SHARE]})\n"
        f"verify   {VERIFIED_ROWS} rows take {verify:.2f} times one "
        f"(at most {MOST_FOR_VERIFY}: {verdicts[verify <= MOST_FOR_VERIFY]})"
    )


if __name__ == "__main__":
    main()
