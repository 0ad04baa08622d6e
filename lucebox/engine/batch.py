"""What goes into a step and what comes out of it."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lucebox.engine.native import ffi, lib
from lucebox.errors import EngineError

NONE: int = lib.LB_NONE
PAGE_TOKENS: int = lib.LB_PAGE_TOKENS
MAX_TOP: int = lib.LB_MAX_TOP
MAX_DRAFTS: int = lib.LB_MAX_DRAFTS

HISTORY_ROOM = 256  # tokens that a sequence with penalties gains before it is copied again
ALL_ROWS = slice(None)

_OUTPUT: int = lib.LB_ROW_OUTPUT
_DRAFT: int = lib.LB_ROW_DRAFT
_ROW_FIELDS = np.dtype([(name, np.int32) for name, _ in ffi.typeof("lb_row").fields])


def pages_for(tokens: int) -> int:
    return (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    logprobs: int | None = None  # alternatives to report; None skips log-probabilities

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


def _sampler_fields(sampling: Sampling) -> dict[str, Any]:
    """Returns the fields of an lb_sampler. They own its arrays."""
    return {
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "bias_tokens": ffi.new("int32_t[]", list(sampling.logit_bias)),
        "biases": ffi.new("float[]", list(sampling.logit_bias.values())),
        "bias_count": len(sampling.logit_bias),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "seed": sampling.seed % 2**64,
        "logprobs": NONE if sampling.logprobs is None else sampling.logprobs,
    }


class ImageSpan(NamedTuple):
    """The positions of a sequence that hold an image's grid, row by row. See lb_image."""

    start: int
    rows: int
    columns: int
    is_bidirectional: bool = False

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


class Sequence:
    """The tokens of one generation, with the pages and the state slot that hold their KV cache."""

    def __init__(self, prompt: Iterable[int], sampling: Sampling) -> None:
        self.tokens = array("i", prompt)  # These only grow. Those of an image are negative.
        self.images: tuple[ImageSpan, ...] = ()  # in order
        self.prompt_length = len(self.tokens)
        self.pages = array("i")
        self.slot = 0  # the state slot
        self.window = 0  # if above 0, attention sees only this many positions
        self.sampling = sampling
        self.mask: bytes | None = None  # a bit for each token, set if it may come next
        self._sampler_fields = _sampler_fields(sampling)
        self._sampler = ffi.new("lb_sampler *", self._sampler_fields)[0]
        self._needs_history = sampling.has_penalties
        self._snapshot: _Snapshot | None = None

    def snapshot(self) -> "_Snapshot":
        """Returns the sequence as the engine takes it. Most steps can use the last one's again."""
        last = self._snapshot
        state = (self.pages, self.slot, self.window, self.mask, self.prompt_length, self.images)
        if last and last.state == state and (not self._needs_history or last.catch_up(self.tokens)):
            return last

        pages = self.pages[:]
        native = ffi.new("lb_sequence *")[0]
        native.pages = native_pages = ffi.from_buffer("int32_t[]", pages)
        native.page_count = len(pages)
        native.prompt_length = self.prompt_length
        native.slot = self.slot
        native.window = self.window
        native.sampler = self._sampler
        arrays = [native_pages, self._sampler_fields]
        if self.images:
            native.images = images = ffi.new("lb_image[]", self.images)
            native.image_count = len(images)
            arrays.append(images)
        mask = None if self.mask is None else bytes(self.mask)
        if mask is not None:
            native.sampler.mask = words = ffi.from_buffer("uint32_t[]", mask)
            native.sampler.mask_words = len(words)
            arrays.append(words)
        if self._needs_history:
            history = self.tokens + array("i", [0]) * HISTORY_ROOM
            native.tokens = tokens = ffi.from_buffer("int32_t[]", history)
            native.token_count = len(self.tokens)
            arrays.append(tokens)
        state = (pages, self.slot, self.window, mask, self.prompt_length, self.images)
        self._snapshot = _Snapshot(native, arrays, state, len(self.tokens) + HISTORY_ROOM)
        return self._snapshot


class _Snapshot(NamedTuple):
    native: Any  # an lb_sequence
    arrays: list[Any]  # cffi keeps nothing alive through a pointer, so this owns what it points to
    state: tuple[Any, ...]  # what it was made from
    history_capacity: int

    def catch_up(self, tokens: "array[int]") -> bool:
        """Appends the new tokens to its history, and returns False if they do not fit."""
        native = self.native
        known = native.token_count
        count = len(tokens)
        if not known <= count <= self.history_capacity:
            return False
        native.tokens[known:count] = tokens[known:]
        native.token_count = count
        return True


class Row(NamedTuple):
    """One position of one sequence in a step."""

    token: int
    position: int
    sequence: int = 0  # an index into the step's sequences
    parent: int = NONE  # an earlier row, or NONE if the previous position is in the KV cache
    output: bool = False  # the step returns a sampled token or a vector for it
    draft: bool = False  # it stays out of the sequence's KV cache until it is committed
    forced: int = NONE  # a token to return in place of a sampled one
    forced_rank: int = 0  # if above 0, it is forced only when it is among this many best
    input: int = NONE  # an index into the step's input vectors


class Rows:
    """A step's rows as the engine reads them, so that a batch is built with no later copy."""

    def __init__(self, capacity: int) -> None:
        self.native = ffi.new("lb_row[]", capacity)
        self.count = 0
        self.output_count = 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(self.count))

    def __getitem__(self, index: int) -> Row:
        row = self.native[index]
        output = bool(row.flags & _OUTPUT)
        draft = bool(row.flags & _DRAFT)
        place = row.token, row.position, row.sequence, row.parent
        return Row(*place, output, draft, row.forced, row.forced_rank, row.input)

    def clear(self) -> None:
        self.count = 0
        self.output_count = 0

    def extend(self, rows: Iterable[Row]) -> None:
        for token, position, sequence, parent, output, draft, forced, rank, vector in rows:
            flags = _DRAFT if draft else 0
            if output:
                flags |= _OUTPUT
                self.output_count += 1
            self.native[self.count] = token, position, sequence, parent, flags, forced, rank, vector
            self.count += 1

    def add_output(self, token: int, position: int, sequence: int) -> int:
        """Adds a plain output row, whose past is all in the KV cache, and returns its index."""
        index = self.count
        self.native[index] = token, position, sequence, NONE, _OUTPUT, NONE, 0, NONE
        self.count += 1
        self.output_count += 1
        return index

    @property
    def fields(self) -> NDArray[np.void]:
        """This is a view of the rows, with the fields of lb_row."""
        return np.frombuffer(ffi.buffer(self.native), _ROW_FIELDS)[: self.count]

    def add_sequence(
        self, tokens: ArrayLike, sequence: int, start: int = 0, outputs: slice = ALL_ROWS
    ) -> None:
        """Adds a chain of rows from the position `start` on, of which `outputs` have outputs."""
        added = self.add_outputs(np.size(tokens))
        self.output_count -= len(added) - len(added[outputs])
        rows = self.fields[added.start :]
        rows[:] = 0, 0, sequence, NONE, 0, NONE, 0, NONE
        rows["token"] = tokens
        rows["position"] = start + np.arange(len(added))
        rows["parent"][1:] = np.arange(added.start, added.stop - 1)
        rows["flags"][outputs] = _OUTPUT

    def add_block(self, root: int, mask: int, masks: int, position: int, sequence: int) -> None:
        """Adds a chain of draft rows: a root, and then mask tokens, which have outputs."""
        first = self.count
        self.count += 1
        self.add_outputs(masks)
        lib.lb_block_rows(self.native, first, root, mask, masks, position, sequence)

    def add_outputs(self, count: int) -> range:
        """Adds output rows that the caller then writes, and returns their indices."""
        added = range(self.count, self.count + count)
        if added.stop > len(self.native):
            raise EngineError(f"there is room for {len(self.native)} rows, not {added.stop}")
        self.count = added.stop
        self.output_count += count
        return added

    def force(self, index: int, forced: int, forced_rank: int) -> None:
        self.native[index].forced = forced
        self.native[index].forced_rank = forced_rank

    def children(self) -> dict[tuple[int, int], int]:
        """Returns each row's index by its parent and its token."""
        rows = self.native[0 : self.count]
        return {(row.parent, row.token): index for index, row in enumerate(rows)}


class Chain(NamedTuple):
    """Further steps, each of which reads the tokens that the one before it has sampled."""

    links: int
    pass_index: int
    stride: int  # 1 if each link stands one position further on, or else 0


NO_CHAIN = Chain(0, 0, 0)


class SampledToken(NamedTuple):
    token: int  # NONE if the logits are not finite or the mask allows nothing
    logprob: float = 0.0
    top: tuple[tuple[int, float], ...] = ()  # the best tokens, with their log-probabilities
    was_forced: bool = False  # the row's `forced_rank` was met, against the sampler's choice


class SampledTokens:
    """The room for a step's results. Of a tree's many, only those that count need be read."""

    def __init__(self, capacity: int) -> None:
        self.native = ffi.new("lb_sampled_token[]", capacity)

    def __getitem__(self, output: int) -> SampledToken:
        native = self.native[output]
        if not (count := native.top_count):
            return SampledToken(native.token, native.logprob, (), native.was_forced)
        top = zip(native.top_tokens[0:count], native.top_logprobs[0:count], strict=True)
        return SampledToken(native.token, native.logprob, tuple(top), native.was_forced)


class NativeBatch:
    """Owns an lb_batch and all that it points to. It is filled again for each step of its pass."""

    def __init__(self, pass_index: int) -> None:
        self.pointer = ffi.new("lb_batch *")
        self.rows = Rows(0)
        self._pass_index = pass_index
        self._chain = NO_CHAIN
        # cffi keeps nothing alive through a pointer, so these attributes own the arrays.
        self._sequences = ffi.new("lb_sequence[]", 0)
        self._snapshots: list[_Snapshot | None] = []
        self._inputs: Any = None

    @classmethod
    def of(
        cls,
        rows: Rows | list[Row],
        sequences: list[Sequence],
        pass_index: int = 0,
        inputs: ArrayLike | None = None,
    ) -> Self:
        batch = cls(pass_index)
        batch.fill(rows, sequences, inputs)
        return batch

    @property
    def output_count(self) -> int:
        return self.rows.output_count * (1 + self._chain.links)

    def fill(
        self,
        rows: Rows | list[Row],
        sequences: list[Sequence],
        inputs: ArrayLike | None = None,
        chain: Chain = NO_CHAIN,
    ) -> None:
        """`Rows` are borrowed. All else is copied, and so may change while the step runs."""
        has_same_shape = len(sequences) == len(self._snapshots) and chain == self._chain
        if rows is not self.rows or not has_same_shape or self._inputs is not None:
            self._lay_out(rows, len(sequences), chain)
        self.pointer.row_count = self.rows.count
        for index, sequence in enumerate(sequences):
            snapshot = self._snapshots[index] = sequence.snapshot()
            self._sequences[index] = snapshot.native
        if inputs is not None:
            self._attach_inputs(inputs)

    def _lay_out(self, rows: Rows | list[Row], sequence_count: int, chain: Chain) -> None:
        """Sets what stays the same from one step of a decoding batch to the next."""
        if not isinstance(rows, Rows):
            listed = rows
            rows = Rows(len(listed))
            rows.extend(listed)
        sequences = ffi.new("lb_sequence[]", sequence_count)
        arrays = rows.native, sequences, ffi.NULL
        self.pointer[0] = *arrays, rows.count, sequence_count, 0, 0, self._pass_index, chain
        self.rows = rows
        self._chain = chain
        self._sequences = sequences
        self._snapshots = [None] * sequence_count
        self._inputs = None

    def _attach_inputs(self, inputs: ArrayLike) -> None:
        vectors = np.array(inputs, np.float32, order="C")
        if vectors.ndim != 2:
            raise EngineError(f"input vectors must form a matrix, not the shape {vectors.shape}")
        rows = self.rows.fields
        if (rows["input"] == NONE).all():
            if len(vectors) != len(rows):
                raise EngineError(f"{len(rows)} rows cannot take {len(vectors)} input vectors")
            rows["input"] = np.arange(len(rows))
        self._inputs = ffi.from_buffer("float[]", vectors)
        self.pointer.inputs = self._inputs
        self.pointer.input_count, self.pointer.input_width = vectors.shape
