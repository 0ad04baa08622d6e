"""Checks each op of a graph on a GPU: against the CPU's reference, and for batch invariance."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lucebox.engine.batch import NONE, ImageSpan, Row, SampledToken, Sampling, Sequence, pages_for
from lucebox.engine.device import Cpu, Device, Gpu, Weights
from lucebox.engine.findings import finding_path, load_finding, save_finding
from lucebox.engine.graph import Graph
from lucebox.engine.memory import Limits
from lucebox.engine.native import ffi, lib
from lucebox.engine.op_cases import CONTEXT, OpCase, case_for, op_signature
from lucebox.engine.ops import KvTypes, Op
from lucebox.engine.program import Program
from lucebox.engine.tensor import Tensor
from lucebox.errors import EngineError, OutOfMemoryError
from lucebox.progress import task

FORMAT = 1  # of the file that keeps a verdict
COMPARED_ROWS = 9  # the last of a case's rows
TOLERANCE = 0.03  # of the norm; 8-bit activations cost under 1% a matmul, and a bug far more
TOKEN_MODULUS = 16  # keeps a token's id as small as the log-probabilities that share its norm
SAMPLING = Sampling(
    temperature=0.8, top_k=40, top_p=0.9, presence_penalty=1.0, logit_bias={0: 1.0}, logprobs=3
)

# What LB_STORE_KV writes shows in the ops that read it, and the others compute nothing.
UNCHECKED_KINDS = (lib.LB_STORE_KV, lib.LB_OUTPUT, lib.LB_SEND, lib.LB_RECEIVE)


def self_check(
    gpu: Gpu, graph: Graph, tensors: Iterable[Tensor], types: KvTypes, cache: Path
) -> None:
    """Raises an error that names a faulty op. The verdict is kept for the build, GPU and driver."""
    tensors_by_name = {tensor.name: tensor for tensor in tensors}
    ops = {
        op_signature(graph, op, tensors_by_name): op
        for op in reversed(graph.ops)  # so that the first op of each signature stays
        if op.kind not in UNCHECKED_KINDS
    }
    path = finding_path(cache, "check", gpu, ops, types)
    problem = load_finding(path, FORMAT).get("problem")
    if not isinstance(problem, str):
        problem = _first_problem(gpu, graph, list(ops.values()), tensors_by_name, types)
        save_finding(path, FORMAT, {"problem": problem})
    if problem:
        raise EngineError(f"it failed its self-check: {problem}. Delete {path} to check again")


def _first_problem(
    gpu: Gpu, graph: Graph, ops: list[Op], tensors: dict[str, Tensor], types: KvTypes
) -> str:
    message = f"Checking {len(ops)} ops on {gpu.name} against the CPU, once"
    with task("checking", message, len(ops)) as advance:
        for op in ops:
            if problem := _check_case(gpu, case_for(graph, op, tensors), types):
                return problem
            advance(1)
    return ""


def _check_case(gpu: Gpu, case: OpCase, types: KvTypes) -> str | None:
    name = f"{ffi.string(ffi.cast('lb_op_kind', case.op.kind))} ({case.op.name})"
    first_compared = case.rows - COMPARED_ROWS
    with closing(Cpu(1, "reference")) as cpu, _program_for(cpu, case, types) as reference:
        expected = _run_from(reference, case, first_compared)

    with _program_for(gpu, case, types) as program:
        try:
            found = _run_from(program, case, first_compared)
            in_other_batches = []
            if _is_batch_invariant(case.op):
                in_other_batches = [
                    _run_from(program, case, 0),
                    _run_from(program, case, case.rows - 1),
                    _run_from(program, case, first_compared, as_drafts=True),
                ]
        except OutOfMemoryError:
            raise
        except EngineError as error:
            raise type(error)(f"in its self-check of {name}, {error}") from None

    distance = np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1)
    if not distance <= TOLERANCE:  # so written that NaN fails
        return f"{name} is {distance:.0%} off the CPU's result"
    if any((other != found[-len(other) :]).any() for other in in_other_batches):
        return f"{name} gives other bits in another batch"
    return None


def _is_batch_invariant(op: Op) -> bool:
    """The exceptions are defined by the step's first or last row, or by what came before it."""
    if op.flags & (lib.LB_NON_CAUSAL | lib.LB_WHOLE_IMAGES):
        return False
    return op.kind not in (
        lib.LB_SALIENCE,
        lib.LB_READ_STATE,
        lib.LB_DYNAMIC_CONV,
        lib.LB_PAIR_SCORES,
    )


@contextmanager
def _program_for(device: Device, case: OpCase, types: KvTypes) -> Iterator[Program]:
    limits = Limits(case.rows, COMPARED_ROWS, CONTEXT, pages_for(CONTEXT), kv_types=types)
    tensors = list(case.graph.tensors.values())
    if isinstance(device, Cpu):
        tensors = [replace(tensor, is_offloaded=False) for tensor in tensors]
    with closing(Weights(device, tensors)) as weights:
        yield Program(case.graph, [weights], limits)


def _run_from(
    program: Program, case: OpCase, start: int, as_drafts: bool = False
) -> NDArray[np.float32]:
    """Returns the op's results for the compared rows, from a step that begins at `start`."""
    op = case.op
    sequence = Sequence([], SAMPLING)
    sequence.pages.extend(reversed(range(program.limits.pages)))
    sequence.images = (ImageSpan(case.rows - COMPARED_ROWS + 1, 2, 3, is_bidirectional=True),)
    tokens = list(range(case.rows))
    if op.kind == lib.LB_SAMPLE:
        vocabulary = op.inputs[0].width
        tokens = [token % vocabulary for token in tokens]
        sequence.tokens.extend(tokens)

    def chain(first: int, end: int, draft: bool) -> list[Row]:
        rows: list[Row] = []
        for position in range(first, end):
            parent = len(rows) - 1 if rows else NONE
            output = position >= case.rows - COMPARED_ROWS
            rows.append(Row(tokens[position], position, 0, parent, output, draft))
        return rows

    if start and op.uses_cache:
        # A KV cache is full before the op that reads it, which is slow on the reference.
        last_op = case.graph.ops[-2] if op.cache != NONE else op
        program.trace(chain(0, start, draft=False), [sequence], last_op)

    rows = chain(start, case.rows, as_drafts)
    if op.kind == lib.LB_SAMPLE:
        return np.array([_as_floats(token) for token in program.step(rows, [sequence])], np.float32)
    inputs = None
    if op.kind == lib.LB_INPUT:
        shape = (case.rows, op.offset + op.outputs[0].width)
        inputs = np.random.default_rng(1).standard_normal(shape)[start:]
    return np.hstack(program.trace(rows, [sequence], op, inputs))[-COMPARED_ROWS:]


def _as_floats(sampled: SampledToken) -> list[float]:
    top_logprobs = [logprob for _, logprob in sampled.top]
    return [sampled.token % TOKEN_MODULUS, sampled.logprob, *top_logprobs]
