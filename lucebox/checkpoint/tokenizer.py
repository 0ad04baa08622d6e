"""Text to token ids, and token ids to bytes."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import tokenizers

from lucebox.errors import CheckpointError

# Checkpoints often declare only one of the tokens that end a turn.
TURN_ENDS = (
    *("<|im_end|>", "<|endoftext|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<turn|>", "<eos>", "<|tool_response>"),
    "</assistant>",
)

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


@cache
def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level vocabularies spell printable bytes as themselves and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)) - set(printable))
    alphabet = {chr(byte): bytes([byte]) for byte in printable}
    return alphabet | {chr(0x100 + index): bytes([byte]) for index, byte in enumerate(others)}


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_bos: bool) -> list[int]:
    # Unlike `encode`, this releases the GIL and computes no offsets.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_bos)
    ids: list[int] = encoding.ids
    return ids


TOKENIZER_BYTES_PER_TOKEN = 900  # the memory that a loaded tokenizer takes, by vocabulary size


class Tokenizer:
    def __init__(
        self,
        source: Path,
        definition: bytes,
        *,
        templates: Mapping[str, str],
        named_tokens: Mapping[str, str],
        stop_tokens: Iterable[int],
        family: str | None = None,
    ) -> None:
        try:
            self._inner = tokenizers.Tokenizer.from_buffer(definition)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{source}: the tokenizer is damaged: {error}") from None
        self._inner.no_padding()
        self._inner.no_truncation()
        self._byte_level = "ByteLevel" in repr(self._inner.decoder)
        # The same vocabulary, shared and not copied, but blind to added tokens.
        self._plain = tokenizers.Tokenizer(self._inner.model)
        self._plain.normalizer = self._inner.normalizer
        self._plain.pre_tokenizer = self._inner.pre_tokenizer
        added = self._inner.get_added_tokens_decoder()
        self._added_text: dict[int, str] = {token: t.content for token, t in added.items()}

        self.templates = templates  # by name; most checkpoints have only "default"
        self.named_tokens = named_tokens  # such as bos_token, for templates
        self.family = family
        self.size: int = max([self._inner.get_vocab_size(False), *(token + 1 for token in added)])
        self.added_tokens = {text: token for token, text in self._added_text.items()}
        self.special_tokens = frozenset(token for token, t in added.items() if t.special)
        self.space_eaters = frozenset(t.content for t in added.values() if t.lstrip)
        ends = map(self.added_tokens.get, (*TURN_ENDS, named_tokens.get("eos_token", "")))
        self.stop_tokens = frozenset([*stop_tokens, *(end for end in ends if end is not None)])

    def encode(self, text: str, *, add_bos: bool = False) -> list[int]:
        """`add_bos` lets the model have its opening token, if it wants one."""
        return _encode(self._inner, text, add_bos)

    def encode_plain(self, text: str) -> list[int]:
        """Spells out even text that looks like a special token."""
        return _encode(self._plain, text, False)

    def spellings(self, count: int) -> list[str | None]:
        """Of the first tokens, to compare vocabularies by."""
        return [self._inner.id_to_token(token) for token in range(count)]

    def token_bytes(self, token: int) -> bytes:
        """May be part of a character, and is empty for an id that only pads the embeddings."""
        if token in self._added_text:
            return self._added_text[token].encode()
        piece: str = self._inner.id_to_token(token) or ""
        if self._byte_level:
            alphabet = _byte_alphabet()
            return b"".join(alphabet.get(letter) or letter.encode() for letter in piece)
        if match := BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("\u2581", " ").encode()
