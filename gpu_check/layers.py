"""Compares a device's logits with those that oracle.py saved, in three weight types.

python -m gpu_check.layers cuda:0 FOLDER --out errors.json
"""

import argparse
import json
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lucebox import machine
from lucebox.checkpoint.quantize import quantized, through_cache
from lucebox.engine import (
    NONE,
    Cpu,
    Device,
    Limits,
    Program,
    Row,
    Sampling,
    Sequence,
    Weights,
    pages_for,
)
from lucebox.loader.devices import open_device
from lucebox.models import build_graph, open_checkpoint
from lucebox.settings import Settings

Logits = NDArray[np.float32]

# The prompt ends in steps of these many rows, since each size of step has its own kernel.
LAST_STEP_ROWS = (23, 16, 8, 1, 1)
# These bound the median row's relative error. Rounding to 8 bits costs up to 0.06 over four layers.
MEDIAN_TOLERANCES = {"none": 0.01, "q8_0": 0.1, "q4_k": 0.1}
# A token whose router is near a tie may go to another expert, and is then further off.
WORST_ROW_TOLERANCE = 0.5


def logits_on(device: Device, folder: Path, quant: str, tokens: list[int]) -> Logits:
    checkpoint = open_checkpoint(folder)
    graph = build_graph(checkpoint).graph
    tensors = quantized(graph.tensors.values(), quant)
    if quant == "q4_k":
        # Q4_K is slow to make, and both the device and the CPU need it.
        tensors = through_cache(checkpoint, tensors, folder / "quantized", machine.usable_cores())
    count = len(tokens)
    pages = pages_for(count)
    limits = Limits(rows=count, outputs=count, context=count, pages=pages)
    sequence = Sequence(tokens, Sampling())
    sequence.pages.extend(range(pages))
    lm_head = graph.ops[-2]  # The last op samples.

    logits = []
    with closing(Weights(device, tensors)) as weights:
        program = Program(graph, [weights], limits)
        start = 0
        for row_count in (count - sum(LAST_STEP_ROWS), *LAST_STEP_ROWS):
            rows = []
            for index in range(row_count):
                position = start + index
                parent = index - 1 if index else NONE
                rows.append(Row(tokens[position], position, parent=parent, output=True))
            logits.append(program.trace(rows, [sequence], lm_head)[0])
            start += row_count
    return np.concatenate(logits)


def relative_errors(actual: Logits, expected: Logits) -> dict[str, float]:
    """A row that is not finite counts as wholly wrong."""
    by_row = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    by_row = np.nan_to_num(by_row, nan=1, posinf=1)
    return {"median": round(float(np.median(by_row)), 5), "worst": round(float(by_row.max()), 5)}


def is_too_far_off(errors: dict[str, float], median_tolerance: float) -> bool:
    return errors["median"] > median_tolerance or errors["worst"] > WORST_ROW_TOLERANCE


def report(results: dict[str, dict[str, float]], failed: list[str], out: Path) -> None:
    """Writes all the results first, so that a failure still has its figures."""
    out.write_text(json.dumps(results))
    if failed:
        sys.exit(f"too far off: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    oracle = np.load(args.folder / "oracle.npz")
    tokens = oracle["tokens"].tolist()
    device = open_device(args.device, Settings())

    results = {}
    failed = []
    for quant, tolerance in MEDIAN_TOLERANCES.items():
        if quant == "q4_k":
            # Against transformers, Q4_K's own loss would hide a fault.
            name = f"{quant} against the CPU"
            expected = logits_on(Cpu(machine.usable_cores()), args.folder, quant, tokens)
        else:
            name = f"{quant} against transformers"
            expected = oracle["logits"]
        errors = relative_errors(logits_on(device, args.folder, quant, tokens), expected)
        results[name] = errors
        print(name, errors)
        if is_too_far_off(errors, tolerance):
            failed.append(name)
    report(results, failed, args.out)


if __name__ == "__main__":
    main()
