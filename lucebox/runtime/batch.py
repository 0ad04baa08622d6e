"""One step's rows: built from requests, and read back into them once the step has run."""

from typing import NamedTuple

from lucebox.engine import NONE, Program, Row, SampledToken, Sequence
from lucebox.runtime.request import Request, TokenConstraint


class BatchEntry(NamedTuple):
    """One request's part of a batch: a chain of its own tokens, then a tree of drafts."""

    request: Request
    token_rows: range
    draft_rows: range
    outputs: range  # its share of the step's sampled tokens


class Batch:
    def __init__(self, program: Program, is_decode: bool) -> None:
        self.is_decode = is_decode  # a step that holds any of a prompt counts as prefill
        self.entries: list[BatchEntry] = []
        self.rows: list[Row] = []
        self.sequences: list[Sequence] = []
        self.output_count = 0
        self._program = program

    def add(self, request: Request, max_tokens: int, max_outputs: int) -> None:
        """Adds the request's next uncomputed tokens, and the drafts that it has to verify."""
        request.start_step()
        end = min(
            request.computed_len + max_tokens,
            request.next_output + max_outputs,
            *(p for p in request.checkpoint_positions if p > request.computed_len),
        )
        token_rows = self._token_rows(request, end)
        first = len(self.rows)
        first_draft = first + len(token_rows)
        rows = token_rows + self._draft_rows(request, first_draft)
        outputs = range(self.output_count, self.output_count + sum(row.output for row in rows))

        self.rows += rows
        self.sequences.append(request.sequence)
        self.output_count = outputs.stop
        self.entries.append(
            BatchEntry(
                request, range(first, first_draft), range(first_draft, len(self.rows)), outputs
            )
        )
        if request.sequence.window and request.cacheable_len is None:
            request.cacheable_len = request.computed_len

    def apply(self, entry: BatchEntry, outputs: list[SampledToken]) -> None:
        """Gives a request what was sampled for it, and commits the drafts that proved right."""
        request = entry.request
        request.computed_len += len(entry.token_rows)
        if request.is_over:  # its sink or its client ended it while the step ran
            return
        request.drafted_tokens += len(entry.draft_rows)
        first_draft = entry.outputs.stop - len(entry.draft_rows)
        # Drafts were sampled with no forced token, and under the mask of the tree's root.
        draft_constraint = TokenConstraint(mask=request.sequence.mask)

        if first_draft > entry.outputs.start:
            for sampled in outputs[entry.outputs.start : first_draft - 1]:
                request.append(sampled)
            self._take(request, entry.token_rows[-1], outputs[first_draft - 1])

        last_accepted = None
        node = request.draft_tree
        while node and not request.is_over:
            node = node.children.get(request.sequence.tokens[-1])
            if not node or node.row is None:
                break
            last_accepted = node.row
            request.accepted_tokens += 1
            request.computed_len += 1
            sampled = outputs[first_draft + node.row - entry.draft_rows.start]
            # Only now has the controller seen the tokens that decide this row's constraint.
            constraint = request.controller.constraint()
            if constraint != draft_constraint:
                sampled = self._resample(request, node.row, constraint)
            self._take(request, node.row, sampled)

        if last_accepted is not None:
            self._program.commit(self.rows, self.sequences, last_accepted)
        request.end_step()

    def _token_rows(self, request: Request, end: int) -> list[Row]:
        tokens = request.sequence.tokens
        rows: list[Row] = []
        for position in range(request.computed_len, end):
            parent = len(self.rows) + len(rows) - 1 if rows else NONE
            row = Row(tokens[position], position, len(self.sequences), parent)
            if position + 1 == len(tokens):
                row = _constrained(row, request.sequence, request.controller.constraint())
            elif position >= request.next_output:
                # A prompt is scored by forcing its own next token.
                row = row._replace(output=True, forced=tokens[position + 1])
            rows.append(row)
        return rows

    def _draft_rows(self, request: Request, first_row: int) -> list[Row]:
        rows: list[Row] = []
        for node in request.drafts_to_verify:
            node.row = first_row + len(rows)
            # The tree's root is the request's last token, whose row comes just before these.
            parent = first_row - 1
            if node.parent and node.parent.row is not None:
                parent = node.parent.row
            position = request.computed_len + node.depth
            rows.append(
                Row(node.token, position, len(self.sequences), parent, output=True, draft=True)
            )
        return rows

    def _take(self, request: Request, row: int, sampled: SampledToken) -> None:
        is_generated = self.rows[row].position + 1 == len(request.sequence.tokens)
        if is_generated and (constraint := request.controller.overrule(sampled)):
            sampled = self._resample(request, row, constraint)
        request.append(sampled)

    def _resample(self, request: Request, row: int, constraint: TokenConstraint) -> SampledToken:
        self.rows[row] = _constrained(self.rows[row], request.sequence, constraint)
        return self._program.resample(self.rows, self.sequences, row)


def _constrained(row: Row, sequence: Sequence, constraint: TokenConstraint) -> Row:
    """Returns the row as an output row. The engine takes the mask from the sequence."""
    sequence.mask = constraint.mask
    return row._replace(output=True, forced=constraint.forced, forced_rank=constraint.forced_rank)
