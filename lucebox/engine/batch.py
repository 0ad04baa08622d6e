"""What goes into a step and what comes out of it."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lucebox.engine.native import ffi, lib
from lucebox.errors import EngineError

NONE: int = lib.LB_NONE
PAGE_TOKENS: int = lib.LB_PAGE_TOKENS
MAX_TOP: int = lib.LB_MAX_TOP
MAX_DRAFTS: int = lib.LB_MAX_DRAFTS

# A device waits while a batch is made, so these are looked up once.
INTS = ffi.typeof("int32_t[]")
_MASK = ffi.typeof("uint32_t[]")
_ROWS = ffi.typeof("lb_row[]")
_SEQUENCES = ffi.typeof("lb_sequence[]")
_BATCH = ffi.typeof("lb_batch *")
_OUTPUT: int = lib.LB_ROW_OUTPUT
_DRAFT: int = lib.LB_ROW_DRAFT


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


class Sequence:
    """The tokens of one generation, with the pages and the state slot that hold their KV cache."""

    def __init__(self, prompt: Iterable[int], sampling: Sampling) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.pages = array("i")
        self.slot = 0  # the state slot
        self.window = 0  # if above 0, attention sees only this many positions
        self.sampling = sampling
        self.mask: bytes | None = None  # a bit for each token, set if it may come next
        self._sampler_fields = _sampler_fields(sampling)
        self._sampler = ffi.new("lb_sampler *", self._sampler_fields)[0]
        self._needs_history = sampling.has_penalties

    def write_native(self, native: Any, arrays: list[Any]) -> None:
        """Fills an lb_sequence. It points to copies, which `arrays` is given to keep alive."""
        native.pages = pages = ffi.from_buffer(INTS, self.pages[:])
        native.page_count = len(pages)
        native.prompt_length = self.prompt_length
        native.slot = self.slot
        native.window = self.window
        native.sampler = self._sampler
        arrays += pages, self._sampler_fields
        if self.mask is not None:
            native.sampler.mask = mask = ffi.from_buffer(_MASK, bytes(self.mask))
            native.sampler.mask_words = len(mask)
            arrays.append(mask)
        if self._needs_history:
            native.tokens = tokens = ffi.from_buffer(INTS, self.tokens[:])
            native.token_count = len(tokens)
            arrays.append(tokens)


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


class Chain(NamedTuple):
    """Further steps, each of which reads the tokens that the one before it has sampled."""

    links: int
    pass_index: int
    stride: int  # 1 if each link stands one position further on, or else 0


class SampledToken(NamedTuple):
    token: int  # NONE if the logits are not finite or the mask allows nothing
    logprob: float = 0.0
    top: tuple[tuple[int, float], ...] = ()  # the best tokens, with their log-probabilities
    was_forced: bool = False  # the row's `forced_rank` was met, against the sampler's choice

    @classmethod
    def from_native(cls, native: Any) -> Self:
        if not (count := native.top_count):
            return cls(native.token, native.logprob, (), native.was_forced)
        top = zip(native.top_tokens[0:count], native.top_logprobs[0:count], strict=True)
        return cls(native.token, native.logprob, tuple(top), native.was_forced)


class NativeBatch:
    """Owns an lb_batch and all that it points to, so its sources may change while a step runs."""

    def __init__(
        self,
        rows: list[Row],
        sequences: list[Sequence],
        pass_index: int,
        inputs: ArrayLike | None = None,
    ) -> None:
        self.source_rows = rows
        self.output_count = 0
        fields = []
        for token, position, sequence, parent, output, draft, forced, rank, vector in rows:
            flags = _DRAFT if draft else 0
            if output:
                flags |= _OUTPUT
                self.output_count += 1
            fields.append((token, position, sequence, parent, flags, forced, rank, vector))

        # cffi keeps nothing alive through a pointer, so these attributes own the arrays.
        self._rows = ffi.new(_ROWS, fields)
        self._sequences = ffi.new(_SEQUENCES, len(sequences))
        self._arrays: list[Any] = []
        for index, each in enumerate(sequences):
            each.write_native(self._sequences[index], self._arrays)
        self.pointer = ffi.new(
            _BATCH,
            (self._rows, self._sequences, ffi.NULL, len(rows), len(sequences), 0, 0, pass_index),
        )
        if inputs is not None:
            self._attach_inputs(rows, inputs)

    def attach_chain(self, chain: Chain) -> None:
        self.pointer.chain = chain
        self.output_count *= 1 + chain.links

    def _attach_inputs(self, rows: list[Row], inputs: ArrayLike) -> None:
        vectors = np.array(inputs, np.float32, order="C")
        if vectors.ndim != 2:
            raise EngineError(f"input vectors must form a matrix, not the shape {vectors.shape}")
        if all(row.input == NONE for row in rows):
            if len(vectors) != len(rows):
                raise EngineError(f"{len(rows)} rows cannot take {len(vectors)} input vectors")
            for index in range(len(rows)):
                self._rows[index].input = index
        self._inputs = ffi.from_buffer("float[]", vectors)
        self.pointer.inputs = self._inputs
        self.pointer.input_count, self.pointer.input_width = vectors.shape
