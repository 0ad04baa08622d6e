"""Turns the ids of OpenAI's vocabulary back into text. LangChain sends those by default."""

import threading
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING, NoReturn

from lucebox.background import in_background
from lucebox.errors import RequestError
from lucebox.timeshare import claim_memory, cooperate, stand_aside

if TYPE_CHECKING:
    from tiktoken import Encoding

ENCODING = "cl100k_base"  # All of OpenAI's embedding models use this one.
VOCABULARY_SIZE = 100_277
# These are bytes from the middle of a character, so no text starts with one. BERT's [CLS] is here.
CONTINUATION_TOKENS = range(94, 124)
LOAD_SECONDS = 15  # Once a download has taken this long, requests no longer wait for it.
SAMPLED_INPUTS = 16
SAMPLED_TOKENS = 64
UNSURE_TOKENS = 4  # So many at the end of a sample may be changed by the cut after them.


def may_be_openai_tokens(tokens: list[int]) -> bool:
    """This needs no table. RoBERTa's special tokens pass: OpenAI's "!" and "#" have their ids."""
    cooperate()
    return tokens[0] not in CONTINUATION_TOKENS and max(tokens) < VOCABULARY_SIZE


def decode_openai_tokens(inputs: list[list[int]]) -> list[str] | None:
    """Returns None unless these are what that vocabulary's tokenizer makes of some texts.

    Ids of another vocabulary also spell something, but its tokens are seldom the same ids again.
    Not all inputs need pass, since a client may cut a long text in the middle of a word.
    """
    encoding = _table.get()
    texts = []
    try:
        for tokens in inputs:
            texts.append(encoding.decode(tokens))
            claim_memory(len(texts[-1]))
    except KeyError:
        return None
    verdicts = [_survives_round_trip(encoding, tokens) for tokens in inputs[:SAMPLED_INPUTS]]
    return texts if 2 * sum(verdicts) >= len(verdicts) else None


def _survives_round_trip(encoding: "Encoding", tokens: list[int]) -> bool:
    cooperate()
    sample = tokens[:SAMPLED_TOKENS]
    again = encoding.encode_ordinary(encoding.decode(sample))
    sure = sample if sample == tokens else sample[:-UNSURE_TOKENS]
    return again[: len(sure)] == sure


class _Table:
    """tiktoken reads it from its cache or downloads it, with no timeout. So a thread does that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loading: Future[Encoding] | None = None
        self._deadline = 0.0

    def get(self) -> "Encoding":
        with self._lock:
            if not self._loading or (self._loading.done() and self._loading.exception()):
                self._loading = in_background(_load, "tiktoken")
                self._deadline = time.monotonic() + LOAD_SECONDS
            loading = self._loading
        stand_aside()
        try:
            return loading.result(self._deadline - time.monotonic())
        except Exception as error:
            raise RequestError(
                f"input: these token ids are not this model's, and the table to read them as "
                f"OpenAI's ({ENCODING}) cannot be had ({type(error).__name__}). Send text: in "
                "LangChain, set check_embedding_ctx_length=False",
                "input",
            ) from None


def _load() -> "Encoding":
    # These are slow to import, and most clients send text.
    import tiktoken.load
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        # tiktoken has no offline mode. It calls this for a table that is not in its cache.
        tiktoken.load.read_file = _refuse_download
    return tiktoken.get_encoding(ENCODING)


def _refuse_download(blobpath: str) -> NoReturn:
    raise FileNotFoundError(blobpath)


_table = _Table()
