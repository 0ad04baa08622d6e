"""Turns text into token ids, and token ids into bytes."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import tokenizers

from lucebox.checkpoint.fim_markers import find_fim_markers
from lucebox.checkpoint.space_prefix import METASPACE, without_prefix
from lucebox.checkpoint.turn_ends import find_turn_ends
from lucebox.checkpoint.windows import encode_in_windows
from lucebox.errors import CheckpointError
from lucebox.timeshare import cooperate

TOKENIZER_BYTES_PER_TOKEN = 900  # A loaded tokenizer takes this much memory per vocabulary entry.
CACHED_SPELLINGS = 1 << 15  # The bytes of this many tokens are kept, which takes about 5 MB.
NO_LIMIT = 1 << 30  # No text has this many tokens.

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece writes a raw byte like this.
PROBE = "a"  # What a tokenizer puts around this text, it puts around any.


class PairFrame(NamedTuple):
    """The special tokens that a cross-encoder wants around its two texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    has_second_type: bool  # The second text and what follows it have a token type of their own.


class Tokenizer:
    def __init__(
        self,
        source: Path,
        definition: bytes,
        *,
        templates: Mapping[str, str],
        named_tokens: Mapping[str, str],
        stop_tokens: Iterable[int],
        pre_tokenizer_name: str | None = None,
        fim_tokens: Mapping[str, str] | None = None,
    ) -> None:
        """Loads `definition`, which is the content of a tokenizer.json.

        `stop_tokens` are those that the checkpoint declares. The vocabulary's turn ends join them.
        """
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(definition)
            _disable_word_cache(self._tokenizer.model)
            _encode(self._tokenizer, PROBE)  # A missing unknown token shows only in use.
        except Exception as error:  # The library raises nothing narrower.
            raise CheckpointError(f"{source}: the tokenizer is damaged: {error}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._is_byte_level = "ByteLevel" in repr(self._tokenizer.decoder)
        # This one shares the vocabulary without copying it, but knows no added tokens.
        self._plain = tokenizers.Tokenizer(self._tokenizer.model)
        self._plain.normalizer = self._tokenizer.normalizer
        self._plain.pre_tokenizer = self._tokenizer.pre_tokenizer
        self._unprefixed = without_prefix(self._tokenizer)

        eos_token = self._marker_id(named_tokens.get("eos_token", ""))
        declared = stop_tokens if eos_token is None else [*stop_tokens, eos_token]
        self.stop_tokens = find_turn_ends(declared, self._marker_id)
        self._mark_special({self._marker_id(named_tokens.get("bos_token", "")), *self.stop_tokens})
        token_id = self._tokenizer.token_to_id
        # Without these, the model cannot fill in the middle.
        self.fim_markers = find_fim_markers(fim_tokens or {}, token_id, self._marker_id)
        added = self._tokenizer.get_added_tokens_decoder()
        self._added_text: dict[int, str] = {token: info.content for token, info in added.items()}
        # A device waits for this. A cache of a method would keep the tokenizer alive.
        spell = partial(_token_bytes, self._tokenizer, self._added_text, self._is_byte_level)
        self.token_bytes: Callable[[int], bytes] = lru_cache(CACHED_SPELLINGS)(spell)

        self.templates = templates  # Most checkpoints have only the one named "default".
        self.named_tokens = named_tokens  # Chat templates use these names, such as `bos_token`.
        self.pre_tokenizer_name = pre_tokenizer_name  # Only a GGUF file names its pre-tokenizer.
        base_size = self._tokenizer.get_vocab_size(with_added_tokens=False)
        self.size: int = max(base_size, max(added, default=-1) + 1)
        self.added_tokens = {text: token for token, text in self._added_text.items()}
        self.special_tokens = frozenset(token for token, info in added.items() if info.special)
        # These added tokens absorb the white space to their left.
        self.lstrip_tokens = frozenset(info.content for info in added.values() if info.lstrip)
        # Whether a space is put before a text, and before the text that follows an added token.
        self.prefixes_text = _encode(self._plain, PROBE) != _encode(self._unprefixed, PROBE)
        self.prefixes_after_tokens = self.prefixes_text and self._probe_after_token()

    def _marker_id(self, text: str) -> int | None:
        """Returns the id of an added token, or of an entry that ordinary text never becomes."""
        token: int | None = self._tokenizer.token_to_id(text)
        if token is None or token in self._tokenizer.get_added_tokens_decoder():
            return token
        is_literal = _entry_bytes(text, self._is_byte_level) == text.encode()
        return token if is_literal and _encode(self._unprefixed, text) != [token] else None

    def _mark_special(self, tokens: set[int | None]) -> None:
        """Some files give their markers the type of an ordinary token, which no text can reach."""
        size = self._tokenizer.get_vocab_size(with_added_tokens=False)
        for token in tokens - self._tokenizer.get_added_tokens_decoder().keys():
            if token is not None and 0 <= token < size:
                text = self._tokenizer.id_to_token(token) or ""
                if self._marker_id(text) == token:
                    self._tokenizer.add_special_tokens([text])

    def _probe_after_token(self) -> bool:
        marker = next(iter(self.added_tokens), "")
        return _encode(self._tokenizer, marker + PROBE)[1:] != _encode(self._unprefixed, PROBE)

    def encode(self, text: str, *, add_bos: bool = False) -> list[int]:
        """Encodes text. With `add_bos`, a model that uses a BOS token gets it first."""
        return list(chain.from_iterable(self.encode_lazily(text, add_bos=add_bos)))

    def encode_plain(self, text: str) -> list[int]:
        """Encodes text as ordinary tokens, even where it looks like a special token."""
        return list(chain.from_iterable(self.encode_lazily(text, plain=True)))

    def encode_lazily(
        self, text: str, *, add_bos: bool = False, plain: bool = False
    ) -> Iterator[list[int]]:
        """Yields the tokens in pieces, so that the caller can stop once it has seen too many."""
        before, after = self.frame if add_bos else ([], [])
        yield before
        yield from _encode_lazily(self._plain if plain else self._tokenizer, text)
        yield after

    def encode_fragment(self, text: str, *, plain: bool = False) -> list[int]:
        """Encodes text from the middle of a reply, to tokens that spell it and no extra space."""
        if not self.prefixes_text:
            return self.encode_plain(text) if plain else self.encode(text)
        tokens = []
        for part in [text] if plain else self._any_added_token.split(text):
            if part in self.added_tokens and not plain:
                tokens.append(self.added_tokens[part])
            else:
                tokens += chain.from_iterable(_encode_lazily(self._unprefixed, part))
        return tokens

    def encode_plain_after_token(self, text: str) -> Iterator[list[int]]:
        """Yields in pieces the ordinary tokens of a text that follows an added token."""
        return _encode_lazily(self._plain if self.prefixes_after_tokens else self._unprefixed, text)

    @cached_property
    def _any_added_token(self) -> re.Pattern[str]:
        longest_first = sorted(self.added_tokens, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the model wants before and after a text."""
        encoding = self._tokenizer.encode(PROBE)
        own = [index for index, text in enumerate(encoding.sequence_ids) if text is not None]
        if not own:
            return encoding.ids, []
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    @cached_property
    def pair_frame(self) -> PairFrame:
        encoding = self._tokenizer.encode(PROBE, PROBE)
        own = [index for index, special in enumerate(encoding.special_tokens_mask) if not special]
        first, second = own[: len(own) // 2], own[len(own) // 2 :]
        if not first:
            return PairFrame([], [], [], has_second_type=False)
        return PairFrame(
            before=encoding.ids[: first[0]],
            between=encoding.ids[first[-1] + 1 : second[0]],
            after=encoding.ids[second[-1] + 1 :],
            has_second_type=encoding.type_ids[second[0]] > 0,
        )

    def token_strings(self, count: int) -> list[str | None]:
        """Returns the first `count` entries of the vocabulary, to compare it with another."""
        return [self._tokenizer.id_to_token(token) for token in range(count)]

    def decode(self, tokens: Iterable[int]) -> str:
        """Returns the text that `encode` makes these tokens of, so without the spaces it adds."""
        data = bytearray()
        is_prefixed = self.prefixes_text
        for token in tokens:
            cooperate()
            piece = self.token_bytes(token)
            is_added = token in self._added_text
            data += piece.removeprefix(b" ") if is_prefixed and not is_added else piece
            is_prefixed = is_added and self.prefixes_after_tokens
        return data.decode(errors="replace")


def _disable_word_cache(model: tokenizers.models.Model) -> None:
    """Each thread would keep megabytes of it after the model is unloaded, to encode 10% faster."""
    if isinstance(model, tokenizers.models.BPE):
        model._resize_cache(0)


def _token_bytes(
    tokenizer: tokenizers.Tokenizer, added_text: dict[int, str], is_byte_level: bool, token: int
) -> bytes:
    """Returns a token's bytes, which may be part of a character.

    An id that only pads the embedding matrix has none.
    """
    if token in added_text:
        return added_text[token].encode()
    return _entry_bytes(tokenizer.id_to_token(token) or "", is_byte_level)


def _entry_bytes(text: str, is_byte_level: bool) -> bytes:
    if is_byte_level:
        alphabet = _byte_alphabet()
        data = b""
        for letter in text:
            data += alphabet.get(letter) or letter.encode()
        return data
    if match := BYTE_TOKEN.fullmatch(text):
        return bytes.fromhex(match[1])
    return text.replace(METASPACE, " ").encode()


def take_tokens(pieces: Iterable[Iterable[int]], limit: int) -> "array[int]":
    """Joins the pieces, but stops after the one that passes the limit."""
    tokens = array("i")
    for piece in pieces:
        tokens.extend(piece)
        if len(tokens) > limit:
            break
    return tokens


def _encode_lazily(tokenizer: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    return encode_in_windows(partial(_encode, tokenizer), text)


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, this call releases the GIL and computes no offsets.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=False)
    ids: list[int] = encoding.ids
    return ids


@cache
def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level vocabularies spell printable bytes as themselves and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)) - set(printable))
    alphabet = {chr(byte): bytes([byte]) for byte in printable}
    return alphabet | {chr(0x100 + index): bytes([byte]) for index, byte in enumerate(others)}
