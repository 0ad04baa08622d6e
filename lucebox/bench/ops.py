"""Breaks a step's time down by the kind of op and by the weights that it reads."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from lucebox.bench.engine import EngineBench, Steps
from lucebox.engine import Row
from lucebox.engine.native import ffi
from lucebox.engine.ops import Op

# Prefill is bound by arithmetic, and decode by memory bandwidth.
UNITS = {"prefill": "GMAC/s", "decode": "GB/s"}
# This matches what a weight's name has around its module: the layer, the suffix and any remark.
NAME_AFFIXES = re.compile(r"^.*?\.\d+\.|^model\.|\.weight\b| .*")
# Programs read these kinds from `--json`, so they keep the names that they were released with.
RELEASED_KINDS = {
    "glu": "gated",
    "mul_act": "gate",
    "gated_delta_net": "delta",
    "read_state": "recall",
    "rope_angles": "angles",
}


@dataclass(frozen=True)
class OpCost:
    """The cost of one op, summed over all layers. The field names are the keys of `--json`."""

    kind: str
    role: str  # the names of its weights
    count: int
    ms: float  # for each step
    share: float  # of the phase's time
    rate: float | None  # in the phase's unit


def op_costs(bench: EngineBench, runs: int) -> dict[str, list[OpCost]]:
    """Returns the costs of each phase, with the slowest op first."""
    return {
        "prefill": _phase_costs(bench, bench.prefill_steps, runs, bench.multiply_adds),
        "decode": _phase_costs(bench, bench.decode_steps, runs, lambda op, _: bench.bytes_read(op)),
    }


def cost_rows(phase: str, costs: list[OpCost]) -> list[list[str]]:
    rows = [[phase, "weights", "ops", "ms", "share", UNITS[phase]]]
    for cost in costs:
        rate = "" if cost.rate is None else f"{cost.rate:6.1f}"
        figures = [f"{cost.count:3}", f"{cost.ms:9.3f}", f"{cost.share:6.1%}", rate]
        rows.append([cost.kind, cost.role, *figures])
    return rows


def kind_of(op: Op) -> str:
    name = str(ffi.string(ffi.cast("lb_op_kind", op.kind))).removeprefix("LB_").lower()
    return RELEASED_KINDS.get(name, name)


def _phase_costs(
    bench: EngineBench,
    new_steps: Callable[[], Steps],
    runs: int,
    work_of: Callable[[Op, list[Row]], float],
) -> list[OpCost]:
    timings = [_seconds_by_op(bench, new_steps()) for _ in range(runs)]
    steps = new_steps()
    groups = defaultdict(list)
    for op in timings[0]:
        groups[kind_of(op), _role(op)].append(op)

    median_seconds = {}
    for key, ops in groups.items():
        run_seconds = [sum(timing[op] for op in ops) for timing in timings]
        median_seconds[key] = statistics.median(run_seconds)
    total_seconds = sum(median_seconds.values())

    costs = []
    for (kind, role), ops in groups.items():
        seconds = median_seconds[kind, role]
        work = sum(work_of(op, rows) for op in ops for rows in steps)
        cost = OpCost(
            kind=kind,
            role=role,
            count=len(ops),
            ms=1000 * seconds / len(steps),
            share=seconds / total_seconds,
            rate=work / seconds / 1e9 if work and seconds else None,
        )
        costs.append(cost)
    return sorted(costs, key=lambda cost: cost.share, reverse=True)


def _seconds_by_op(bench: EngineBench, steps: Steps) -> dict[Op, float]:
    totals: dict[Op, float] = defaultdict(float)
    for rows in steps:
        for op, seconds in bench.model.program.timed_step(rows, [bench.sequence]).items():
            totals[op] += seconds
    return totals


def _role(op: Op) -> str:
    """Names an op's weights without their layer, as in `self_attn.q_proj + k_proj`."""
    if not op.weights:
        return ""
    # The parts of a fused matrix have one name.
    first, *others = dict.fromkeys(NAME_AFFIXES.sub("", name) for name in op.weights)
    module = first[: first.rfind(".") + 1]
    return " + ".join([first, *(name.removeprefix(module) for name in others)])
