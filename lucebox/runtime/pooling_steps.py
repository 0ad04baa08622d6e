"""Packs the inputs of a pooling model into steps, and runs those."""

from collections import deque
from collections.abc import Generator, Iterable
from collections.abc import Sequence as Items
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lucebox.engine import Limits, Program, Sampling, Sequence, pages_for
from lucebox.engine.batch import ALL_ROWS, Rows
from lucebox.models.pooling import PoolingGraph
from lucebox.models.pooling.head import FIRST_ROW, Floats

# Each input starts a page, so a step of short inputs takes this many times the pages of its rows.
PAGES_PER_FULL_PAGE = 4
NO_ROWS = slice(0)
NO_SAMPLING = Sampling()


class PoolingInput(NamedTuple):
    tokens: Items[int]
    second_start: int | None = None  # From here on, the tokens of a pair are of the second type.


@dataclass(eq=False)
class PoolingRequest:
    """`results` gets a row for each input. Cancelling it ends the request."""

    inputs: list[PoolingInput]
    results: Future[Floats] = field(default_factory=Future)
    finished: list[Floats] = field(default_factory=list)
    # These two belong to an input that takes several steps.
    position: int = 0
    states: list[Floats] = field(default_factory=list)


class Piece(NamedTuple):
    """The part of one input that a step computes."""

    request: PoolingRequest
    input: PoolingInput
    positions: range
    pages: range

    @property
    def is_last(self) -> bool:
        return self.positions.stop == len(self.input.tokens)


def pooling_limits(pooling_graph: PoolingGraph, context: int, chunk: int) -> Limits:
    """An encoder needs a whole input in one step. A causal model reads a long one in chunks."""
    pages = _short_pages(chunk) + (pages_for(context) if context > chunk else 0)
    rows = chunk if pooling_graph.is_causal else max(chunk, context)
    outputs = rows if pooling_graph.head.rows == ALL_ROWS else min(rows, _short_pages(chunk))
    return Limits(rows=rows, outputs=outputs, context=context, pages=pages)


def _short_pages(chunk: int) -> int:
    """The inputs that fit a chunk lie in the first so many pages, and a longer one after them."""
    return PAGES_PER_FULL_PAGE * pages_for(chunk)


class PoolingSteps:
    def __init__(self, pooling_graph: PoolingGraph, program: Program, chunk: int) -> None:
        self._model = pooling_graph
        self._program = program
        self._chunk = chunk
        self._rows = Rows(program.limits.rows)

    def schedule(self, requests: deque[PoolingRequest]) -> list[Piece]:
        """Fills a step from the requests in order. Only one long input is begun at a time."""
        pieces: list[Piece] = []
        free_rows = self._chunk
        next_page = 0
        is_long_begun = any(request.position for request in requests)
        for request in requests:
            for index in range(len(request.finished), len(request.inputs)):
                pooling_input = request.inputs[index]
                length = len(pooling_input.tokens)
                if length > self._chunk:
                    if not pieces and (request.position or not is_long_begun):
                        return [self._long_piece(request, pooling_input)]
                    break
                pages = range(next_page, next_page + pages_for(length))
                if length > free_rows or pages.stop > _short_pages(self._chunk):
                    return pieces
                pieces.append(Piece(request, pooling_input, range(length), pages))
                free_rows -= length
                next_page = pages.stop
        return pieces

    def run(self, pieces: list[Piece]) -> Generator[None, None, None]:
        """Adds the results to the pieces' requests. Within a long step it yields now and then."""
        rows = self._rows
        rows.clear()
        sequences = []
        ends = []
        for index, piece in enumerate(pieces):
            tokens = piece.input.tokens[piece.positions.start : piece.positions.stop]
            rows.add_sequence(tokens, index, piece.positions.start, self._outputs_of(piece))
            ends.append(rows.output_count)
            sequence = Sequence((), NO_SAMPLING)
            sequence.pages.extend(piece.pages)
            sequences.append(sequence)

        inputs = self._input_vectors(piece.input for piece in pieces)
        if len(rows) > self._chunk:
            states = yield from self._program.forward_in_slices(rows, sequences, inputs=inputs)
        else:
            states = self._program.forward(rows, sequences, inputs=inputs)
        for piece, own_states in zip(pieces, np.split(states, ends[:-1]), strict=True):
            self._update(piece, own_states)

    def _long_piece(self, request: PoolingRequest, pooling_input: PoolingInput) -> Piece:
        limits = self._program.limits
        positions = range(request.position, len(pooling_input.tokens))[: limits.rows]
        pages = range(_short_pages(self._chunk), limits.pages)
        return Piece(request, pooling_input, positions, pages)

    def _outputs_of(self, piece: Piece) -> slice:
        wanted = self._model.head.rows
        has_wanted_row = piece.positions.start == 0 if wanted == FIRST_ROW else piece.is_last
        return wanted if wanted == ALL_ROWS or has_wanted_row else NO_ROWS

    def _input_vectors(self, inputs: Iterable[PoolingInput]) -> Floats | None:
        tables = self._model.position_tables
        if not tables:
            return None
        return np.vstack([tables.vectors(each.tokens, each.second_start) for each in inputs])

    def _update(self, piece: Piece, states: Floats) -> None:
        request = piece.request
        request.states.append(states)
        request.position = piece.positions.stop
        if piece.is_last:
            request.finished.append(self._model.head(np.vstack(request.states)))
            request.states.clear()
            request.position = 0
