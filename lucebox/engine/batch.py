"""What goes into a step and what comes out of it."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from lucebox.engine.native import ffi, lib

NONE: int = lib.LB_NONE
PAGE_TOKENS: int = lib.LB_PAGE_TOKENS
MAX_TOP: int = lib.LB_MAX_TOP
MAX_DRAFTS: int = lib.LB_MAX_DRAFTS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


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


class Sequence:
    """The tokens of one generation, and the pages and the slot that remember them."""

    def __init__(self, prompt: Iterable[int], sampling: Sampling) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.pages = array("i")
        self.slot = 0
        self.window = 0  # if above 0, attention sees only this many positions
        self.sampling = sampling
        self.mask: bytes | None = None  # a bit for each token that may come next
        self._bias = (
            ffi.new("int32_t[]", list(sampling.logit_bias)),
            ffi.new("float[]", list(sampling.logit_bias.values())),
        )
        self._sampler = {
            **{name: value for name, value in vars(sampling).items() if name != "logit_bias"},
            "bias_tokens": self._bias[0],
            "biases": self._bias[1],
            "bias_count": len(sampling.logit_bias),
            "seed": sampling.seed % 2**64,
            "logprobs": NONE if sampling.logprobs is None else sampling.logprobs,
        }

    def _lend(self, loans: ExitStack) -> dict[str, Any]:
        sampler = self._sampler
        if self.mask is not None:
            mask = loans.enter_context(ffi.from_buffer("uint32_t[]", self.mask))
            sampler = sampler | {"mask": mask, "mask_words": len(mask)}
        return {
            "pages": loans.enter_context(ffi.from_buffer("int32_t[]", self.pages)),
            "tokens": loans.enter_context(ffi.from_buffer("int32_t[]", self.tokens)),
            "page_count": len(self.pages),
            "token_count": len(self.tokens),
            "prompt_length": self.prompt_length,
            "slot": self.slot,
            "window": self.window,
            "sampler": sampler,
        }


class Row(NamedTuple):
    token: int
    position: int
    sequence: int = 0
    parent: int = NONE  # an earlier row, or NONE if the previous position is in the cache
    output: bool = False
    draft: bool = False  # stays out of the sequence's pages until it is committed
    forced: int = NONE
    forced_rank: int = 0  # if above 0, force only a token that is among this many best

    def native(self) -> tuple[int, ...]:
        flags = self.output * lib.LB_ROW_OUTPUT | self.draft * lib.LB_ROW_DRAFT
        return *self[:4], flags, self.forced, self.forced_rank


class SampledToken(NamedTuple):
    token: int  # NONE if no token could be picked
    logprob: float = 0.0
    top: tuple[tuple[int, float], ...] = ()
    was_forced: bool = False  # the row's `forced_rank` was met, against the sampler's choice

    @classmethod
    def from_native(cls, pick: Any) -> Self:
        top = tuple((pick.top_tokens[i], pick.top_logprobs[i]) for i in range(pick.top_count))
        return cls(pick.token, pick.logprob, top, pick.was_forced)


@contextmanager
def native_batch(rows: list[Row], sequences: list[Sequence], number: int) -> Iterator[Any]:
    """An lb_batch that borrows the sequences' arrays, which cannot grow meanwhile."""
    with ExitStack() as loans:
        native_rows = ffi.new("lb_row[]", [row.native() for row in rows])
        native_sequences = ffi.new("lb_sequence[]", [s._lend(loans) for s in sequences])
        yield ffi.new(
            "lb_batch *", (native_rows, native_sequences, len(rows), len(sequences), number)
        )
