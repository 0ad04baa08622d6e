"""Keeps a model from beginning what takes several tokens to open, such as a harmony header."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lucebox.chat.framing import Ban
from lucebox.chat.grammar.matcher import mask_without
from lucebox.checkpoint import Tokenizer


class TokenBan(NamedTuple):
    after: tuple[int, ...]
    mask: bytes  # This allows all but the first token of the banned word.


def token_bans(bans: Iterable[Ban], tokenizer: Tokenizer, vocab_size: int) -> tuple[TokenBan, ...]:
    encode = tokenizer.encode_fragment
    return tuple(
        TokenBan(tuple(encode(ban.after)), mask_without(encode(ban.word)[:1], vocab_size))
        for ban in bans
    )


class BanWatch:
    """Follows the last tokens of a sequence, for the bans that they bring into force."""

    def __init__(self, bans: Sequence[TokenBan], prompt: Sequence[int]) -> None:
        self._bans = bans
        self._longest = max((len(ban.after) for ban in bans), default=1)
        self._tail = tuple(prompt[-self._longest :])

    def accept(self, token: int) -> None:
        self._tail = (*self._tail, token)[-self._longest :]

    def masks(self) -> list[bytes]:
        return [ban.mask for ban in self._bans if self._tail[-len(ban.after) :] == ban.after]
