"""Times the candidates of a GPU's knobs on a model's own program, and keeps the fastest."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median
from time import perf_counter
from typing import Any

from lucebox.console import warn
from lucebox.engine.batch import Row
from lucebox.engine.device import Gpu, Knob
from lucebox.engine.findings import finding_path, load_finding, save_finding
from lucebox.engine.op_cases import op_signature
from lucebox.engine.program import Program
from lucebox.engine.trial_steps import DEEP, Kind, Trial, TrialSteps
from lucebox.progress import task

FORMAT = 1  # of the file that keeps a choice

# The knobs are tuned in this order, each with the winners of those before it.
TRIALS = {
    Knob.FUSION: [Trial(Kind.DECODE)],
    Knob.GEMV: [Trial(Kind.DECODE)],
    Knob.VERIFY: [Trial(Kind.TREE)],
    Knob.PREFILL: [Trial(Kind.CHUNK)],
    Knob.ATTENTION: [Trial(kind, DEEP) for kind in Kind],
}

# Fewer weights than this stay in a GPU's cache, and the host then bounds a step with any candidate.
MIN_WEIGHT_BYTES = 32_000_000
MAX_SECONDS = 10.0  # The knobs that are not settled by then keep their first candidates.

# A candidate replaces the first if it is faster by MARGIN in WINS of ROUNDS rounds. Their order is
# reversed in every other round, so a clock that is speeding up or slowing down can win only half.
ROUNDS = 4
WINS = 3
MARGIN = 0.005

# A turn repeats a step for this long, and counts the fastest run. A small step is launched plainly
# at first, and then captured, so its third run is the first that is as in serving.
TURN_SECONDS = 0.02
MIN_RUNS = {Kind.DECODE: 3, Kind.TREE: 3, Kind.CHUNK: 1}

Turn = dict[str, float]  # milliseconds, by trial


@dataclass(frozen=True)
class Tuning:
    """Knobs are named in lower case."""

    chosen: dict[str, int]
    timings: dict[str, list[Turn]]  # the median of each candidate, for the knobs that were settled
    is_sound: bool  # if not, the fastest gave wrong bits, and the plain kernels were chosen


class _OutOfTimeError(Exception):
    pass


def tune(gpu: Gpu, program: Program, cache: Path) -> None:
    """Sets the knobs for the GPU's part of the first pass, and keeps the choice in `cache`."""
    stage = next((stage for stage in program.first_pass_stages if stage.device is gpu), None)
    if not stage or stage.weights[0].nbytes + stage.weights[0].offloaded_bytes < MIN_WEIGHT_BYTES:
        return
    tensors = {tensor.name: tensor for weights in stage.weights for tensor in weights.tensors}
    signatures = [op_signature(program.graph, op, tensors) for op in stage.passes[0]]
    path = finding_path(cache, "tuning", gpu, signatures, program.limits.kv_types)
    stored = load_finding(path, FORMAT)
    if not _fits(gpu, stored):
        stored = asdict(time_knobs(gpu, program))
        save_finding(path, FORMAT, stored)
    _set_knobs(gpu, stored["chosen"])
    if not stored["is_sound"]:
        warn(
            f"the fastest kernels gave other bits than the plain ones on {gpu.name}, so the plain "
            f"ones run. Please report that, with {path}"
        )


def time_knobs(gpu: Gpu, program: Program) -> Tuning:
    """Leaves the knobs at their best candidates, and the KV cache and the states as they were."""
    chosen = _first_candidates()
    timings = {}
    steps = TrialSteps(program, gpu)
    deadline = perf_counter() + MAX_SECONDS
    message = f"Timing the kernels' variants on {gpu.name}, once"
    with task("tuning", message, len(TRIALS)) as advance, steps.leaving_no_trace():
        with suppress(_OutOfTimeError):
            for knob in TRIALS:
                _set_knobs(gpu, chosen)
                winner, turns = _race(gpu, knob, steps, deadline)
                chosen[_name(knob)] = winner
                timings[_name(knob)] = [_medians(own_turns) for own_turns in turns]
                advance(1)
        # Where not even one knob was settled in time, a conversation would take far too long.
        is_sound = not timings or _gives_plain_bits(gpu, steps, chosen)
    if not is_sound:
        chosen = _plain_candidates(gpu)
    _set_knobs(gpu, chosen)
    return Tuning(chosen, timings, is_sound)


def _race(gpu: Gpu, knob: Knob, steps: TrialSteps, deadline: float) -> tuple[int, list[list[Turn]]]:
    """Returns the winner, and each candidate's turns. One that can no longer win takes no more."""
    first, *rivals = gpu.candidates(knob)
    rows = {trial: steps.rows_for(trial) for trial in TRIALS[knob]}
    turns: list[list[Turn]] = [[] for _ in gpu.candidates(knob)]

    def ratios(rival: int) -> list[float]:
        """Returns its time over the first's in each round. Each trial has an equal say."""
        rounds = zip(turns[rival], turns[first], strict=True)
        return [fmean(own[trial] / base[trial] for trial in own) for own, base in rounds]

    def losses(rival: int) -> int:
        return sum(ratio > 1 - MARGIN for ratio in ratios(rival))

    order = [first, *rivals]
    for _ in range(ROUNDS):
        if not rivals:
            break
        for candidate in order:
            gpu.tune(knob, candidate)
            turn = {str(trial): _best_ms(steps, trial, rows[trial], deadline) for trial in rows}
            turns[candidate].append(turn)
        rivals = [rival for rival in rivals if losses(rival) <= ROUNDS - WINS]
        order = [candidate for candidate in reversed(order) if candidate in (first, *rivals)]
    return min(rivals, key=lambda rival: median(ratios(rival)), default=first), turns


def _best_ms(steps: TrialSteps, trial: Trial, rows: list[Row], deadline: float) -> float:
    """Noise only ever adds time, so the fastest run says most."""
    best = math.inf
    runs = 0
    turn_end = perf_counter() + TURN_SECONDS
    while runs < MIN_RUNS[trial.kind] or perf_counter() < turn_end:
        start = perf_counter()
        if start > deadline:
            raise _OutOfTimeError
        steps.run(trial.kind, rows)
        best = min(best, perf_counter() - start)
        runs += 1
    return 1000 * best


def _medians(turns: list[Turn]) -> Turn:
    trials = turns[0] if turns else {}
    return {trial: round(median(turn[trial] for turn in turns), 3) for trial in trials}


def _gives_plain_bits(gpu: Gpu, steps: TrialSteps, chosen: dict[str, int]) -> bool:
    """The self-check has run each op alone, with the first candidates. This extends its verdict."""
    _set_knobs(gpu, _plain_candidates(gpu))
    expected = steps.conversation()
    _set_knobs(gpu, chosen)
    return repr(steps.conversation()) == repr(expected)  # As text, a NaN equals itself.


def _name(knob: Knob) -> str:
    return knob.name.lower()


def _first_candidates() -> dict[str, int]:
    return {_name(knob): 0 for knob in Knob}


def _plain_candidates(gpu: Gpu) -> dict[str, int]:
    return _first_candidates() | {_name(Knob.FUSION): gpu.candidates(Knob.FUSION)[-1]}


def _set_knobs(gpu: Gpu, chosen: dict[str, int]) -> None:
    for knob in Knob:
        gpu.tune(knob, chosen[_name(knob)])


def _fits(gpu: Gpu, stored: dict[str, Any]) -> bool:
    chosen = stored.get("chosen")
    if not isinstance(chosen, dict) or not isinstance(stored.get("is_sound"), bool):
        return False
    candidates = {knob: chosen.get(_name(knob)) for knob in Knob}
    return all(type(c) is int and c in gpu.candidates(knob) for knob, c in candidates.items())
