"""Splits text into the chunks that are kept or dropped, and joins the kept ones again."""

import re
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from lucebox.chat.attachments import SPACED_MARK, on_own_lines

CHUNK_TOKENS = 32  # A chunk ends at the sentence end that is nearest to this length.
MAX_SENTENCE_CHARACTERS = 320  # A longer sentence is split between words.
GAP = " [...]"

# The escapes are the full stop, exclamation mark and question mark of Chinese and Japanese.
SENTENCE_END = re.compile(r"(?<=[.!?])(?= )|(?<=[\n\u3002\uff01\uff1f])(?!\n)")
# This matches a run of whole words, or else one long word, or else a part of text with no spaces.
WORD_RUN = re.compile(r".{1,128}(?=\s|\Z)|.{1,320}?(?=\s|\Z)|.{128}", re.DOTALL)


class Chunk(NamedTuple):
    text: str
    tokens: list[int]  # These are the scorer's tokens, not the model's.
    marks: tuple[str, ...] = ()  # These pictures follow it, and stay whether it is kept or not.


def split_into_chunks(text: str, encode: Callable[[str], list[int]]) -> list[Chunk]:
    """Splits the text and not its tokens, so that what is kept is exactly what the client sent.

    The text must not start with a picture.
    """
    first, *rest = SPACED_MARK.split(text)
    chunks = _text_chunks(first, encode)
    for mark, text_after in zip(rest[::2], rest[1::2], strict=True):
        chunks[-1] = chunks[-1]._replace(marks=(*chunks[-1].marks, mark))
        chunks += _text_chunks(text_after, encode)
    return chunks


def _text_chunks(text: str, encode: Callable[[str], list[int]]) -> list[Chunk]:
    chunks: list[Chunk] = []
    for sentence in _sentences(text):
        tokens = encode(sentence)
        if chunks and len(chunks[-1].tokens) + len(tokens) // 2 < CHUNK_TOKENS:
            chunks[-1] = Chunk(chunks[-1].text + sentence, chunks[-1].tokens + tokens)
        else:
            chunks.append(Chunk(sentence, tokens))
    return chunks


def join_chunks(chunks: list[Chunk], kept: Container[int], first_index: int = 0) -> str:
    """Returns the text of the kept chunks, with one mark for each gap.

    `kept` holds indices that count from `first_index`.
    """
    parts: list[str] = []
    is_in_gap = False
    for index, chunk in enumerate(chunks, first_index):
        if index in kept:
            if is_in_gap and not chunk.text.startswith(" "):
                parts.append("\n")
            parts.append(chunk.text)
            is_in_gap = False
        elif not is_in_gap:
            parts.append(GAP)
            is_in_gap = True
        if chunk.marks:
            parts.append(on_own_lines(chunk.marks))
            is_in_gap = False
    return "".join(parts)


def _sentences(text: str) -> Iterator[str]:
    """Yields the text's sentences and lines, the long ones in parts."""
    for sentence in SENTENCE_END.split(text):
        if len(sentence) > MAX_SENTENCE_CHARACTERS:
            yield from WORD_RUN.findall(sentence)
        elif sentence:
            yield sentence
