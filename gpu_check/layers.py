"""Holds a device to the logits that oracle.py saved, in three types of weights.

python -m gpu_check.layers cuda:0 FOLDER --out errors.json
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lucebox import machine
from lucebox.checkpoint.quantize import quantized, through_cache
from lucebox.engine import (
    NONE,
    Device,
    Limits,
    Program,
    Row,
    Sampling,
    Sequence,
    Weights,
    pages_for,
)
from lucebox.loader.placement import open_device
from lucebox.models import build_graph, open_checkpoint
from lucebox.settings import Settings

Logits = NDArray[np.float32]

LAST_STEPS = (23, 16, 8, 1, 1)  # rows; each size of step has its own kernel
# For the median row, as a share of its norm. Rounding to 8 bits costs up to 0.06 over four layers.
TOLERANCES = {"none": 0.01, "q8_0": 0.1, "q4_k": 0.1}
# A token whose router is near a tie may go to another expert, and is then further off.
WORST_ROW = 0.5


def logits_on(device: Device, folder: Path, quant: str, tokens: list[int]) -> Logits:
    checkpoint = open_checkpoint(folder)
    graph = build_graph(checkpoint).graph
    tensors = quantized(graph.tensors.values(), quant)
    if quant == "q4_k":  # which is slow to make, and is needed twice
        tensors = through_cache(checkpoint, tensors, folder / "quantized", machine.usable_cores())
    count, pages = len(tokens), pages_for(len(tokens))
    program = Program(graph, [Weights(device, tensors)], Limits(count, count, count, pages))
    sequence = Sequence(tokens, Sampling())
    sequence.pages.extend(range(pages))
    head, start, pieces = graph.ops[-2], 0, []
    for size in (count - sum(LAST_STEPS), *LAST_STEPS):
        rows = [
            Row(tokens[start + i], start + i, 0, i - 1 if i else NONE, True) for i in range(size)
        ]
        pieces.append(program.trace(rows, [sequence], head)[0])
        start += size
    return np.concatenate(pieces)


def errors_of(found: Logits, wanted: Logits) -> dict[str, float]:
    by_row = np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    by_row = np.nan_to_num(by_row, nan=1, posinf=1)
    return {"median": round(float(np.median(by_row)), 5), "worst": round(float(by_row.max()), 5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    oracle, device = np.load(args.folder / "oracle.npz"), open_device(args.device, Settings())
    tokens, errors, wrong = oracle["tokens"].tolist(), {}, []
    for quant, tolerance in TOLERANCES.items():
        against, wanted = "transformers", oracle["logits"]
        if quant == "q4_k":  # whose own loss would hide a fault
            cpu = Device(machine.usable_cores())
            against, wanted = "the CPU", logits_on(cpu, args.folder, quant, tokens)
        name = f"{quant} against {against}"
        errors[name] = errors_of(logits_on(device, args.folder, quant, tokens), wanted)
        print(name, errors[name])
        if errors[name]["median"] > tolerance or errors[name]["worst"] > WORST_ROW:
            wrong.append(name)
    args.out.write_text(json.dumps(errors))
    if wrong:
        sys.exit(f"too far off: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
