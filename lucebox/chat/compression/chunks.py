"""Cuts text into the chunks that are kept or dropped, and puts the kept ones together again."""

import re
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

CHUNK_TOKENS = 32
LONGEST_SENTENCE = 320  # characters
GAP = " [...]"

SENTENCE_END = re.compile(r"(?<=[.!?])(?= )|(?<=[\n\u3002\uff01\uff1f])(?!\n)")
# Whole words, unless the text has no spaces to go by.
WORDS = re.compile(r".{1,128}(?=\s|\Z)|.{1,320}?(?=\s|\Z)|.{128}", re.DOTALL)


class Chunk(NamedTuple):
    text: str
    tokens: list[int]


def chunks_of(text: str, encode: Callable[[str], list[int]]) -> list[Chunk]:
    """Chunks are cut from the text and not from its tokens, so what is kept is the client's very
    text, in whole sentences or lines, whatever the scorer's tokenizer makes of it."""
    chunks: list[Chunk] = []
    for piece in _pieces(text):
        tokens = encode(piece)
        if chunks and len(chunks[-1].tokens) + len(tokens) // 2 < CHUNK_TOKENS:
            chunks[-1] = Chunk(chunks[-1].text + piece, chunks[-1].tokens + tokens)
        else:
            chunks.append(Chunk(piece, tokens))
    return chunks


def joined(chunks: list[Chunk], kept: Container[int], first: int = 0) -> str:
    """With a mark wherever text is missing. `first` is the number of the first chunk."""
    parts: list[str] = []
    for index, chunk in enumerate(chunks, first):
        if index in kept:
            is_glued = parts and parts[-1] is GAP and not chunk.text.startswith(" ")
            parts.append("\n" + chunk.text if is_glued else chunk.text)
        elif not parts or parts[-1] is not GAP:
            parts.append(GAP)
    return "".join(parts)


def _pieces(text: str) -> Iterator[str]:
    for sentence in filter(None, SENTENCE_END.split(text)):
        yield from WORDS.findall(sentence) if len(sentence) > LONGEST_SENTENCE else [sentence]
