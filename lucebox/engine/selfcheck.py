"""Holds a GPU to the CPU's reference, and to its own bits, on every op that a graph has."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lucebox.engine.batch import NONE, PAGE_TOKENS, Row, Sampling, Sequence
from lucebox.engine.device import Cpu, Gpu, Weights
from lucebox.engine.graph import Graph
from lucebox.engine.memory import Limits
from lucebox.engine.native import ffi, lib
from lucebox.engine.ops import KvTypes, Op
from lucebox.engine.program import Program
from lucebox.engine.tensor import Tensor
from lucebox.engine.trials import CONTEXT, Trial, form_of, trial_for
from lucebox.errors import EngineError, OutOfMemoryError
from lucebox.files import atomic_write
from lucebox.progress import task

FORMAT = 1
TAIL = 9  # the rows that are compared
TOLERANCE = 0.03  # of the norm; 8-bit activations cost under 1% a product, and a bug far more
SAMPLING = Sampling(0.8, 40, 0.9, presence_penalty=1.0, logit_bias={0: 1.0}, logprobs=3)


def self_check(
    gpu: Gpu, graph: Graph, tensors: Iterable[Tensor], types: KvTypes, cache: Path
) -> None:
    """Raises an error that names the op. The verdict is kept for this build, GPU and driver."""
    named = {tensor.name: tensor for tensor in tensors}
    # What LB_STORE_KV writes shows in the ops that read it.
    ops = {form_of(graph, op, named): op for op in graph.ops[::-1] if op.kind != lib.LB_STORE_KV}
    key = hashlib.sha256(repr((gpu.identity, sorted(map(repr, ops)), types)).encode())
    path = cache / f"check-{key.hexdigest()[:16]}.json"
    if (problem := _recalled(path)) is None:
        message = f"Checking {len(ops)} ops on {gpu.name} against the CPU, once"
        with task("checking", message, len(ops)) as advance:
            for op in ops.values():
                if problem := _problem(gpu, trial_for(graph, op, named), types) or "":
                    break
                advance(1)
        with suppress(OSError), atomic_write(path) as file:  # or else it is checked again
            file.write(json.dumps({"format": FORMAT, "problem": problem}).encode())
    if problem:
        raise EngineError(f"it failed its self-check: {problem}. Delete {path} to check again")


def _recalled(path: Path) -> str | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (stored := json.loads(path.read_bytes()))["format"] == FORMAT:
            return str(stored["problem"])
    return None


def _describe(op: Op) -> str:
    return f"{ffi.string(ffi.cast('lb_op_kind', op.kind))} ({op.name})"


def _depends_on_step(op: Op) -> bool:
    """These are defined by the step's last row, or by what came before the step."""
    return bool(op.flags & lib.LB_NON_CAUSAL) or op.kind in (lib.LB_SALIENCE, lib.LB_READ_STATE)


def _problem(gpu: Gpu, trial: Trial, types: KvTypes) -> str | None:
    limits = Limits(trial.rows, TAIL, CONTEXT, CONTEXT // PAGE_TOKENS, 1, types)
    reference, program = (
        Program(trial.graph, [Weights(device, trial.graph.tensors.values())], limits)
        for device in (Cpu(1, "reference"), gpu)
    )
    wanted = _tail(reference, trial, trial.rows - TAIL)
    try:
        found = _tail(program, trial, trial.rows - TAIL)
        again = [
            _tail(program, trial, start, drafts)
            for start, drafts in ((0, False), (trial.rows - 1, False), (trial.rows - TAIL, True))
            if not _depends_on_step(trial.op)
        ]
    except OutOfMemoryError:
        raise
    except EngineError as error:
        raise EngineError(f"in its self-check of {_describe(trial.op)}, {error}") from None

    distance = np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) or 1)
    if not distance <= TOLERANCE:
        return f"{_describe(trial.op)} is {distance:.0%} off the CPU's result"
    if any((other != found[-len(other) :]).any() for other in again):
        return f"{_describe(trial.op)} gives other bits in another batch"
    return None


def _tail(program: Program, trial: Trial, start: int, drafts: bool = False) -> NDArray[np.float32]:
    """The results for the last rows, from a step that begins at `start`."""
    op, count = trial.op, trial.rows
    is_sampler = op.kind == lib.LB_SAMPLE
    sequence = Sequence([], SAMPLING)
    sequence.tokens.extend(token % op.operands[0].width for token in range(count))
    sequence.pages.extend(reversed(range(program.limits.pages)))

    def rows(first: int, end: int, drafts: bool = False) -> list[Row]:
        tokens = sequence.tokens if is_sampler else range(count)
        return [
            Row(tokens[i], i, 0, i - first - 1 if i > first else NONE, i >= count - TAIL, drafts)
            for i in range(first, end)
        ]

    if start and op.uses_cache:  # a cache is written before the op, which is slow on the reference
        program.trace(rows(0, start), [sequence], trial.graph.ops[-2] if op.cache >= 0 else op)
    if is_sampler:
        picks = program.step(rows(start, count, drafts), [sequence])
        return np.array([[p.token % 16, p.logprob, *dict(p.top).values()] for p in picks], "f")
    return np.hstack(program.trace(rows(start, count, drafts), [sequence], op))[-TAIL:]
