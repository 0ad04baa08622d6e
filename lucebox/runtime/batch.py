"""One step's rows: built from requests, and read back into them once the step has run."""

from typing import NamedTuple

from lucebox.engine import NONE, Program, Row, SampledToken, Sequence
from lucebox.engine.batch import Rows, SampledTokens
from lucebox.runtime.request import Request, TokenConstraint


class BatchEntry(NamedTuple):
    """One request's part of a batch: a chain of its own tokens, then a tree of drafts."""

    request: Request
    start: int  # the position of its first row
    token_rows: range
    draft_rows: range
    outputs: range  # those of the step's sampled tokens that its own tokens give


class Batch:
    def __init__(self, program: Program, is_decode: bool) -> None:
        self.is_decode = is_decode  # a step that holds any of a prompt counts as prefill
        self.entries: list[BatchEntry] = []
        self.rows = Rows(program.limits.outputs if is_decode else program.limits.rows)
        self.sequences: list[Sequence] = []
        self._program = program

    def add(self, request: Request, max_tokens: int, max_outputs: int) -> None:
        """Adds the request's next uncomputed tokens, and the drafts that it has to verify."""
        rows = self.rows
        sequence = request.sequence
        start = request.computed_len
        first_row = rows.count
        first_output = rows.output_count
        if self.is_decode:
            # The engine takes the mask from the sequence.
            forced, forced_rank, sequence.mask = request.controller.constraint()
            rows.add_output(sequence.tokens[-1], start, len(self.sequences), forced, forced_rank)
        else:
            request.start_step()
            rows.extend(self._token_rows(request, max_tokens, max_outputs))
        token_rows = range(first_row, rows.count)
        outputs = range(first_output, rows.output_count)

        draft_rows = range(0)
        if request.has_drafts and request.draft_tree:
            draft_rows = request.draft_tree.write_rows(rows)
            if sequence.window and request.cacheable_len is None:
                request.cacheable_len = start
        self.sequences.append(sequence)
        self.entries.append(BatchEntry(request, start, token_rows, draft_rows, outputs))

    def apply(self, entry: BatchEntry, sampled: SampledTokens) -> None:
        """Gives a request what was sampled for it, and commits the drafts that proved right."""
        request, _, token_rows, draft_rows, outputs = entry
        request.computed_len += len(token_rows)
        if request.is_over or not outputs:  # Its sink or its client may have ended it meanwhile.
            return
        request.drafted_tokens += len(draft_rows)
        root_mask = request.sequence.mask
        for output in range(outputs.start, outputs.stop - 1):
            request.append(sampled[output])
        self._take(request, token_rows.stop - 1, sampled[outputs.stop - 1])
        if draft_rows:
            # Drafts were sampled with no forced token, and under the mask of the tree's root.
            self._accept_drafts(entry, sampled, TokenConstraint(mask=root_mask))
            request.drop_drafts()

    def fail(self, error: Exception) -> None:
        for entry in self.entries:
            entry.request.fail(error)

    def _token_rows(self, request: Request, max_tokens: int, max_outputs: int) -> list[Row]:
        sequence = request.sequence
        tokens = sequence.tokens
        end = min(
            request.computed_len + max_tokens,
            request.next_output + max_outputs,
            *(p for p in request.checkpoint_positions if p > request.computed_len),
        )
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

    def _accept_drafts(
        self, entry: BatchEntry, outputs: SampledTokens, draft_constraint: TokenConstraint
    ) -> None:
        request = entry.request
        root = entry.token_rows[-1]
        last = root
        while not request.is_over:
            row = self.rows.child(last, request.sequence.tokens[-1], entry.draft_rows.stop)
            if row is None:
                break
            last = row
            request.accepted_tokens += 1
            request.computed_len += 1
            # Only now has the controller seen the tokens that decide this row's constraint.
            constraint = request.controller.constraint()
            if constraint == draft_constraint:
                sampled = outputs[entry.outputs[-1] + row - root]
            else:
                sampled = self._resample(request, row, constraint)
            self._take(request, row, sampled)
        if last != root:
            self._program.commit(self.rows, self.sequences, last)

    def _take(self, request: Request, row: int, sampled: SampledToken) -> None:
        is_generated = request.computed_len == len(request.sequence.tokens)
        if is_generated and (constraint := request.controller.overrule(sampled)):
            sampled = self._resample(request, row, constraint)
        request.append(sampled)

    def _resample(self, request: Request, row: int, constraint: TokenConstraint) -> SampledToken:
        request.sequence.mask = constraint.mask
        self.rows.force(row, constraint.forced, constraint.forced_rank)
        return self._program.resample(self.rows, self.sequences, row)
