"""Turns text into token ids, and token ids into bytes."""

import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path

import tokenizers

from lucebox.checkpoint.windows import encode_in_windows
from lucebox.errors import CheckpointError

TOKENIZER_BYTES_PER_TOKEN = 900  # A loaded tokenizer takes this much memory per vocabulary entry.
NO_LIMIT = 1 << 30  # No text has this many tokens.

# Vocabularies in SentencePiece's style write a space as this character, and a raw byte as <0xNN>.
METASPACE = "\u2581"
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(
        self,
        source: Path,
        definition: bytes,
        *,
        templates: Mapping[str, str],
        named_tokens: Mapping[str, str],
        stop_tokens: Iterable[int],
        end_tokens: Iterable[str] = (),
        pre_tokenizer_name: str | None = None,
    ) -> None:
        """Loads `definition`, which is the content of a tokenizer.json.

        Those of `end_tokens` that are among its added tokens join `stop_tokens`.
        """
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise CheckpointError(f"{source}: the tokenizer is damaged: {error}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._is_byte_level = "ByteLevel" in repr(self._tokenizer.decoder)
        # This one shares the vocabulary without copying it, but knows no added tokens.
        self._plain = tokenizers.Tokenizer(self._tokenizer.model)
        self._plain.normalizer = self._tokenizer.normalizer
        self._plain.pre_tokenizer = self._tokenizer.pre_tokenizer
        added = self._tokenizer.get_added_tokens_decoder()
        self._added_text: dict[int, str] = {token: info.content for token, info in added.items()}

        self.templates = templates  # Most checkpoints have only the one named "default".
        self.named_tokens = named_tokens  # Chat templates use these names, such as `bos_token`.
        self.pre_tokenizer_name = pre_tokenizer_name  # Only a GGUF file names its pre-tokenizer.
        base_size = self._tokenizer.get_vocab_size(with_added_tokens=False)
        self.size: int = max(base_size, max(added, default=-1) + 1)
        self.added_tokens = {text: token for token, text in self._added_text.items()}
        self.special_tokens = frozenset(token for token, info in added.items() if info.special)
        # These added tokens absorb the white space to their left.
        self.lstrip_tokens = frozenset(info.content for info in added.values() if info.lstrip)
        end_texts = (*end_tokens, named_tokens.get("eos_token", ""))
        end_ids = [self.added_tokens[text] for text in end_texts if text in self.added_tokens]
        self.stop_tokens = frozenset([*stop_tokens, *end_ids])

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
        before, after = self._frame if add_bos else ([], [])
        yield before
        yield from encode_in_windows(
            partial(_encode, self._plain if plain else self._tokenizer), text
        )
        yield after

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the model wants before and after a text."""
        encoding = self._tokenizer.encode("a")
        own = [index for index, text in enumerate(encoding.sequence_ids) if text is not None]
        if not own:
            return encoding.ids, []
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def token_strings(self, count: int) -> list[str | None]:
        """Returns the first `count` entries of the vocabulary, to compare it with another."""
        return [self._tokenizer.id_to_token(token) for token in range(count)]

    def token_bytes(self, token: int) -> bytes:
        """Returns a token's bytes, which may be part of a character.

        An id that only pads the embedding matrix has none.
        """
        if token in self._added_text:
            return self._added_text[token].encode()
        text: str = self._tokenizer.id_to_token(token) or ""
        if self._is_byte_level:
            alphabet = _byte_alphabet()
            return b"".join(alphabet.get(letter) or letter.encode() for letter in text)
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
