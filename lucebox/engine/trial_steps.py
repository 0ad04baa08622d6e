"""Makes up steps of the kinds that serving takes, to try a GPU's knobs on a loaded program."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

from lucebox.engine.batch import (
    MAX_TOP,
    NONE,
    PAGE_TOKENS,
    NativeBatch,
    Row,
    SampledToken,
    Sampling,
    Sequence,
    pages_for,
)
from lucebox.engine.device import Device
from lucebox.engine.memory import CacheUnit
from lucebox.engine.ops import Op
from lucebox.engine.program import Program

TREE_ROWS = 23  # as in the default draft tree
TREE_CHAIN_ROWS = 16  # The others branch off this chain.
CHUNK_ROWS = 512
CHUNK_OPS = 200  # A whole chunk would take too long, and later layers only repeat the first.
DEEP = 16384  # At this depth, attention is enough of a step for its candidates to differ.
PROMPT_ROWS = 100  # enough for the prefill kernels


class Kind(Enum):
    DECODE = 1  # Each value is the rows of such a step.
    TREE = TREE_ROWS
    CHUNK = CHUNK_ROWS


class Trial(NamedTuple):
    kind: Kind
    depth: int = PAGE_TOKENS

    def __str__(self) -> str:
        return f"{self.kind.name.lower()} at {self.depth}"


class TrialSteps:
    """Their sequence has the first pages and the first state slot, whatever those hold.

    Of a split program, `run` runs only the device's own stage, so the others do not blur its time.
    """

    def __init__(self, program: Program, device: Device) -> None:
        self._program = program
        stages = program.first_pass_stages
        index = [stage.device for stage in stages].index(device)
        self._stage = stages[index]
        if index:
            stages[index - 1].send_noise()
        limits = program.limits
        self._context = min(limits.context, limits.pages * PAGE_TOKENS, DEEP + CHUNK_ROWS)
        self._sequence = self._sequence_with(Sampling())
        self._saved: dict[tuple[CacheUnit, int], bytearray] = {}

        self._last_chunk_op = _narrow_op_near_end(self._stage.passes[0][:CHUNK_OPS])
        # Varied tokens go to varied experts.
        vocabulary = range(stages[-1].passes[0][-1].inputs[0].width)
        self._tokens = random.Random(0).choices(vocabulary, k=CHUNK_ROWS)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Puts back the pages, the state slot and the experts' counts that its steps change."""
        use_counts = self._program.read_use_counts()
        try:
            yield
        finally:
            while self._saved:
                (unit, index), data = self._saved.popitem()
                self._program.write(unit, index, memoryview(data))
            self._program.write_use_counts(use_counts)

    def rows_for(self, trial: Trial) -> list[Row]:
        """Returns the trial's rows, which are fewer or less deep if the program's limits say so."""
        limits = self._program.limits
        count = min(trial.kind.value, limits.rows, self._context)
        if trial.kind is Kind.CHUNK:
            return self._chain(count, min(trial.depth, self._context - count))
        count = min(count, limits.outputs)
        return self._tree(count, min(trial.depth, self._context - count))

    def run(self, kind: Kind, rows: list[Row]) -> None:
        batch = NativeBatch.of(rows, [self._sequence])
        if kind is Kind.CHUNK:
            self._stage.trace(batch, self._last_chunk_op)
        else:
            self._stage.run(batch)

    def conversation(self) -> list[SampledToken]:
        """Returns the best tokens after a prompt, in a draft tree, and after that is committed."""
        program = self._program
        sequences = [self._sequence_with(Sampling(logprobs=MAX_TOP))]
        prompt = self._chain(min(PROMPT_ROWS, program.limits.rows, self._context // 2), 0)
        tree = self.rows_for(Trial(Kind.TREE, len(prompt)))
        accepted = len(tree) // 2
        decode = self.rows_for(Trial(Kind.DECODE, tree[accepted].position + 1))
        sampled = program.step(prompt, sequences) + program.step(tree, sequences)
        program.commit(tree, sequences, accepted)
        return sampled + program.step(decode, sequences)

    def _sequence_with(self, sampling: Sampling) -> Sequence:
        sequence = Sequence([], sampling)
        sequence.pages.extend(range(pages_for(self._context)))
        return sequence

    def _chain(self, count: int, depth: int) -> list[Row]:
        self._save(depth, depth + count)
        rows: list[Row] = []
        for index, token in enumerate(self._tokens[:count]):
            parent = index - 1 if index else NONE
            rows.append(Row(token, depth + index, parent=parent, output=index == count - 1))
        return rows

    def _tree(self, count: int, depth: int) -> list[Row]:
        self._save(depth, depth + count)
        rows = [Row(self._tokens[0], depth, output=True)]
        for index, token in enumerate(self._tokens[1:count], 1):
            parent = index - 1 if index < TREE_CHAIN_ROWS else index - TREE_CHAIN_ROWS
            position = rows[parent].position + 1
            rows.append(Row(token, position, parent=parent, output=True, draft=True))
        return rows

    def _save(self, start: int, end: int) -> None:
        """Keeps what rows at these positions will overwrite."""
        pages = [(CacheUnit.PAGE, page) for page in range(start // PAGE_TOKENS, pages_for(end))]
        for unit, index in [(CacheUnit.SLOT, self._sequence.slot), *pages]:
            if (unit, index) not in self._saved and self._program.unit_bytes(unit):
                self._saved[unit, index] = self._program.read(unit, index)


def _narrow_op_near_end(ops: list[Op]) -> Op:
    """A trace ends by downloading its op's result, which would blur the timing if it were wide."""
    traceable = [op for op in ops if len(op.outputs) == 1 and not op.outputs[0].selected]
    last_quarter = traceable[len(traceable) * 3 // 4 :]
    return min(reversed(last_quarter), key=lambda op: op.outputs[0].width)
