"""One step's rows: built from requests, and read back into them once the step has run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from lucebox.engine import NONE, Program, Row, SampledToken, Sequence
from lucebox.engine.batch import Rows, SampledTokens
from lucebox.models.vision import Vectors
from lucebox.runtime.images import ReadyImage
from lucebox.runtime.request import Request, TokenConstraint

NO_ROWS = range(0)


@dataclass(slots=True)
class BatchEntry:
    """One request's part of a batch: a chain of its own tokens, then a tree of drafts."""

    request: Request
    sequence: int  # its index among the batch's sequences
    token_count: int = 1
    last_row: int = 0  # that of its last own token, which is the root of its drafts
    draft_rows: range = NO_ROWS
    outputs: range = NO_ROWS  # in a prefill, those of the step's sampled tokens that are its own


class Batch(ABC):
    is_decode = False

    def __init__(self, program: Program, capacity: int) -> None:
        self.entries: list[BatchEntry] = []
        self.rows = Rows(capacity)
        self.sequences: list[Sequence] = []
        self._embeddings: list[Vectors] = []
        self._program = program

    @property
    def requests(self) -> list[Request]:
        return [entry.request for entry in self.entries]

    @property
    def inputs(self) -> Vectors | None:
        """The embeddings that the rows of images name."""
        return np.concatenate(self._embeddings) if self._embeddings else None

    def prepare(self) -> None:  # noqa: B027 (a prefill has nothing to prepare)
        """Does a part of `apply` that needs no result, and so can be done while the step runs."""

    @abstractmethod
    def apply(self, entry: BatchEntry, sampled: SampledTokens) -> None:
        """Gives a request what was sampled for it."""

    def fail(self, error: Exception) -> None:
        for entry in self.entries:
            entry.request.fail(error)

    def _take(self, request: Request, row: int, sampled: SampledToken) -> None:
        """Appends a generated token, or the one that the controller has in its place."""
        if constraint := request.controller.overrule(sampled):
            sampled = self._resample(request, row, constraint)
        request.append(sampled)

    def _resample(self, request: Request, row: int, constraint: TokenConstraint) -> SampledToken:
        request.sequence.mask = constraint.mask
        self.rows.force(row, constraint.forced, constraint.forced_rank)
        return self._program.resample(self.rows, self.sequences, row)


class PrefillBatch(Batch):
    """Holds a part of some prompt. Requests that are decoding come along with one row each."""

    def __init__(self, program: Program) -> None:
        super().__init__(program, program.limits.rows)

    def add(self, request: Request, max_tokens: int, max_outputs: int) -> None:
        """Adds the request's next uncomputed tokens."""
        request.start_step()
        added = self._token_rows(request, max_tokens, max_outputs)
        if request.ready_image:
            self._attach_embeddings(added, request.ready_image)
        first_output = self.rows.output_count
        self.rows.extend(added)
        outputs = range(first_output, self.rows.output_count)
        last_row = len(self.rows) - 1
        entry = BatchEntry(request, len(self.sequences), len(added), last_row, outputs=outputs)
        self.entries.append(entry)
        self.sequences.append(request.sequence)

    def apply(self, entry: BatchEntry, sampled: SampledTokens) -> None:
        request = entry.request
        request.computed_len += entry.token_count
        if request.is_over:  # Its sink or its client has ended it while the step ran.
            return
        for output in entry.outputs:
            if request.next_output + 1 < request.sequence.prompt_length:
                request.append_score(sampled[output])
            else:
                self._take(request, entry.last_row, sampled[output])

    def _token_rows(self, request: Request, max_tokens: int, max_outputs: int) -> list[Row]:
        sequence = request.sequence
        tokens = sequence.tokens
        end = _step_end(request, max_tokens, max_outputs)
        rows: list[Row] = []
        for position in range(request.computed_len, end):
            parent = len(self.rows) + len(rows) - 1 if rows else NONE
            row = Row(tokens[position], position, len(self.sequences), parent)
            if position + 1 == len(tokens):
                forced, forced_rank, sequence.mask = request.controller.constraint()
                row = row._replace(output=True, forced=forced, forced_rank=forced_rank)
            elif position >= request.next_output:
                # A prompt is scored by forcing its own next token.
                row = row._replace(output=True, forced=tokens[position + 1])
            rows.append(row)
        return rows

    def _attach_embeddings(self, rows: list[Row], image: ReadyImage) -> None:
        """Gives each row that has a key an embedding in its place."""
        keyed = [index for index, row in enumerate(rows) if row.token < 0]
        if not keyed:
            return
        for vector, index in enumerate(keyed, sum(map(len, self._embeddings))):
            rows[index] = rows[index]._replace(token=image.row_token, input=vector)
        self._embeddings.append(image.embeddings_between(rows[0].position, rows[-1].position + 1))


def _step_end(request: Request, max_tokens: int, max_outputs: int) -> int:
    """Returns the position at which the request's rows of a prefill stop."""
    start = request.computed_len
    checkpoints = (position for position in request.checkpoint_positions if position > start)
    end = min(start + max_tokens, request.next_output + max_outputs, *checkpoints)
    if span := request.bidirectional_span_at(end):
        return span.start if span.start > start else span.end
    return end


class DecodeBatch(Batch):
    """Holds each request's newest token and its drafts, so that every row is an output.

    It serves for as long as the same requests go on, and only its rows are written again.
    """

    is_decode = True

    def __init__(self, program: Program, requests: list[Request]) -> None:
        super().__init__(program, program.limits.outputs)
        self.entries = [BatchEntry(request, index) for index, request in enumerate(requests)]
        self.sequences = [request.sequence for request in requests]
        self._children: dict[tuple[int, int], int] = {}

    def write_rows(self, entry: BatchEntry) -> None:
        """Adds the entry's rows for the next step. They are sound even if its controller raises."""
        request = entry.request
        sequence = request.sequence
        rows = self.rows
        entry.last_row = rows.add_output(sequence.tokens[-1], request.computed_len, entry.sequence)
        entry.draft_rows = NO_ROWS
        if request.has_drafts and request.draft_tree:
            entry.draft_rows = request.draft_tree.write_rows(rows)
            if sequence.window and request.cacheable_len is None:
                request.cacheable_len = request.computed_len
        # The engine takes the mask from the sequence.
        forced, forced_rank, sequence.mask = request.controller.constraint()
        if forced != NONE:
            rows.force(entry.last_row, forced, forced_rank)

    def prepare(self) -> None:
        self._children = self.rows.children()

    def apply(self, entry: BatchEntry, sampled: SampledTokens) -> None:
        request = entry.request
        request.computed_len += 1
        if request.is_over:  # Its sink or its client has ended it while the step ran.
            return
        if entry.draft_rows:
            self._verify(entry, sampled)
        else:
            self._take(request, entry.last_row, sampled[entry.last_row])

    def _verify(self, entry: BatchEntry, outputs: SampledTokens) -> None:
        """Takes tokens for as long as they had been drafted, and commits those drafts."""
        request = entry.request
        tokens = request.sequence.tokens
        request.drafted_tokens += len(entry.draft_rows)
        # Drafts were sampled with no forced token, and under the mask of the tree's root.
        draft_constraint = TokenConstraint(mask=request.sequence.mask)
        row = entry.last_row
        self._take(request, row, outputs[row])
        while (child := self._children.get((row, tokens[-1]))) and not request.is_over:
            row = child
            request.accepted_tokens += 1
            request.computed_len += 1
            # Only now has the controller seen the tokens that decide this row's constraint.
            constraint = request.controller.constraint()
            if constraint == draft_constraint:
                self._take(request, row, outputs[row])
            else:
                self._take(request, row, self._resample(request, row, constraint))
        if row != entry.last_row:
            self._program.commit(self.rows, self.sequences, row)
        request.drop_drafts()
