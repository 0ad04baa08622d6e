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


def _native_sampler(sampling: Sampling) -> dict[str, Any]:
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
        self._sampler = _native_sampler(sampling)
        self._needs_history = sampling.has_penalties

    def to_native(self) -> dict[str, Any]:
        """Returns the fields of an lb_sequence. They own copies of the arrays that can change."""
        sampler = self._sampler
        if self.mask is not None:
            mask = ffi.from_buffer("uint32_t[]", bytes(self.mask))
            sampler = sampler | {"mask": mask, "mask_words": len(mask)}
        fields = {
            "pages": ffi.from_buffer("int32_t[]", self.pages[:]),
            "page_count": len(self.pages),
            "prompt_length": self.prompt_length,
            "slot": self.slot,
            "window": self.window,
            "sampler": sampler,
        }
        if self._needs_history:
            fields["tokens"] = ffi.from_buffer("int32_t[]", self.tokens[:])
            fields["token_count"] = len(self.tokens)
        return fields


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

    def to_native(self) -> tuple[int, ...]:
        """Returns the fields of an lb_row, in order."""
        token, position, sequence, parent, output, draft, forced, forced_rank, vector = self
        flags = lib.LB_ROW_OUTPUT if output else 0
        if draft:
            flags |= lib.LB_ROW_DRAFT
        return token, position, sequence, parent, flags, forced, forced_rank, vector


class SampledToken(NamedTuple):
    token: int  # NONE if the logits are not finite or the mask allows nothing
    logprob: float = 0.0
    top: tuple[tuple[int, float], ...] = ()  # the best tokens, with their log-probabilities
    was_forced: bool = False  # the row's `forced_rank` was met, against the sampler's choice

    @classmethod
    def from_native(cls, native: Any) -> Self:
        top = tuple((native.top_tokens[i], native.top_logprobs[i]) for i in range(native.top_count))
        return cls(native.token, native.logprob, top, native.was_forced)


class NativeBatch:
    """Owns an lb_batch and all that it points to, so its sources may change while a step runs."""

    def __init__(
        self,
        rows: list[Row],
        sequences: list[Sequence],
        pass_index: int,
        inputs: ArrayLike | None = None,
    ) -> None:
        self.output_count = len([row for row in rows if row.output])
        # cffi keeps nothing alive through a pointer, so these attributes own the arrays.
        self._sequence_fields = [sequence.to_native() for sequence in sequences]
        self._sequences = ffi.new("lb_sequence[]", self._sequence_fields)
        self._rows = ffi.new("lb_row[]", [row.to_native() for row in rows])
        fields = {
            "rows": self._rows,
            "sequences": self._sequences,
            "row_count": len(rows),
            "sequence_count": len(sequences),
            "pass": pass_index,
        }
        self.pointer = ffi.new("lb_batch *", fields)
        if inputs is not None:
            self._attach_inputs(rows, inputs)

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
