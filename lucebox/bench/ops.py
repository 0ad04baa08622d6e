"""Where a step's time goes, by kind of op and by the weights that it reads."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from lucebox.bench.engine import Bench
from lucebox.engine import Row
from lucebox.engine.native import ffi
from lucebox.engine.ops import Op

UNITS = {"prefill": "GMAC/s", "decode": "GB/s"}  # of what bounds each phase


@dataclass(frozen=True)
class Cost:
    """Of the ops that do the same job in every layer."""

    kind: str
    role: str
    count: int
    ms: float  # in a step
    share: float
    rate: float | None  # in the phase's unit


def op_costs(bench: Bench, runs: int) -> dict[str, list[Cost]]:
    """For each phase, the dearest first."""
    return {
        "prefill": _costs(bench, bench.prefill, runs, bench.products),
        "decode": _costs(bench, bench.decode, runs, lambda op, _: bench.bytes_read(op)),
    }


def cost_rows(phase: str, costs: list[Cost]) -> list[list[str]]:
    rows = [[phase, "weights", "ops", "ms", "share", UNITS[phase]]]
    for c in costs:
        rate = "" if c.rate is None else f"{c.rate:6.1f}"
        rows.append([c.kind, c.role, f"{c.count:3}", f"{c.ms:9.3f}", f"{c.share:6.1%}", rate])
    return rows


def _costs(
    bench: Bench, steps: list[list[Row]], runs: int, work: Callable[[Op, list[Row]], float]
) -> list[Cost]:
    program = bench.model.program
    timings = [[program.timed_step(rows, [bench.sequence]) for rows in steps] for _ in range(runs)]
    groups = defaultdict(list)
    for op in timings[0][0]:
        groups[kind_of(op), _role(op)].append(op)
    seconds = {
        key: statistics.median(sum(step[op] for step in run for op in ops) for run in timings)
        for key, ops in groups.items()
    }
    costs = []
    for key, ops in groups.items():
        done, taken = sum(work(op, rows) for op in ops for rows in steps), seconds[key]
        rate = done / taken / 1e9 if done and taken else None
        share = taken / sum(seconds.values())
        costs.append(Cost(*key, len(ops), 1000 * taken / len(steps), share, rate))
    return sorted(costs, key=lambda cost: -cost.share)


def kind_of(op: Op) -> str:
    return str(ffi.string(ffi.cast("lb_op_kind", op.kind))).removeprefix("LB_").lower()


def _role(op: Op) -> str:
    """Such as `self_attn.q_proj + k_proj`: no layer, and the module only once."""
    names = [re.sub(r"^.*?\.\d+\.|^model\.|\.weight$| .*", "", name) for name in op.weights]
    module = names[0][: names[0].rfind(".") + 1] if names else ""
    return " + ".join([*names[:1], *(name.removeprefix(module) for name in names[1:])])
