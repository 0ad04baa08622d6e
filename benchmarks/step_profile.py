"""Sums a step's timed launches by kernel, and lists the work that the baselines are to do."""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from lucebox.bench.ops import kind_of
from lucebox.engine.native import lib
from lucebox.engine.stage import KernelLaunch
from lucebox.loader.model import Model

Json = dict[str, Any]

MATMUL_KERNELS = ("gemv", "gemm")


class MatmulShape(NamedTuple):
    """It describes a batch of products of a (rows, columns) and a (columns, outputs) matrix."""

    batch: int
    rows: int
    columns: int
    outputs: int


def milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 3)


def profile_of(
    model: Model, launches: list[KernelLaunch], rows: int, outputs: int, depth: int
) -> Json:
    """Returns a step's time by kernel, and the work that a library would do in its place."""
    total_seconds = _seconds(launches)
    by_kernel = defaultdict(list)
    for launch in launches:
        by_kernel[f"{kind_of(launch.op)}/{launch.kernel}"].append(launch)
    kernels = {}
    for label in sorted(by_kernel, key=lambda label: _seconds(by_kernel[label]), reverse=True):
        seconds = _seconds(by_kernel[label])
        kernels[label] = {
            "launches": len(by_kernel[label]),
            "ms": milliseconds(seconds),
            "share": round(seconds / total_seconds, 3),
        }
    matmuls = [launch for launch in launches if launch.kernel in MATMUL_KERNELS]
    attention = [launch for launch in launches if launch.op.kind == lib.LB_ATTENTION]
    return {
        "launches": len(launches),
        "ms": milliseconds(total_seconds),
        "products_ms": milliseconds(_seconds(matmuls)),
        "attention_ms": milliseconds(_seconds(attention)),
        "kernels": kernels,
        "work": {
            "products": _matmul_work(model, rows, outputs),
            "attention": _attention_work(model, rows, depth),
        },
    }


def _seconds(launches: list[KernelLaunch]) -> float:
    return sum(launch.seconds for launch in launches)


def _matmul_work(model: Model, rows: int, outputs: int) -> list[Json]:
    """Lists the shapes of a step's matrix products, each with the `count` of its occurrences."""
    graph = model.program.graph
    experts = model.config.num_experts
    experts_per_token = model.config.num_experts_per_tok
    counts: Counter[MatmulShape] = Counter()
    for op in graph.ops:
        matrices = [graph.tensors[name] for name in op.weights]
        if op.kind == lib.LB_EXPERTS:
            # Under random routing, this is the chance that no row goes to a given expert.
            idle_chance = (1 - experts_per_token / experts) ** rows
            active = round(experts * (1 - idle_chance))
            rows_each = round(rows * experts_per_token / active)
            for matrix in matrices:
                counts[MatmulShape(active, rows_each, matrix.columns, matrix.rows // experts)] += 1
        elif op.kind in (lib.LB_MATMUL, lib.LB_GLU):
            input_rows = outputs if op.inputs[0].selected else rows
            for matrix in matrices:
                counts[MatmulShape(1, input_rows, matrix.columns, matrix.rows)] += 1
    return [shape._asdict() | {"count": count} for shape, count in counts.items()]


def _attention_work(model: Model, rows: int, depth: int) -> Json:
    config = model.config
    return {
        "count": len(model.program.graph.caches),
        "heads": config.num_key_value_heads,
        "queries": rows * config.num_attention_heads // config.num_key_value_heads,
        "keys": depth + math.ceil(rows / 2),  # A row sees this many on average.
        "head_dim": config.head_dim,
    }
