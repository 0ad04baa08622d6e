"""How pictures stand in a conversation: as marks in the text of its messages.

So a picture keeps its place through all that joins, moves or shortens text. A mark is a secret
number and then the picture's digest, both in digits, which no escaping or filter changes. No client
can write one.
"""

import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple

from lucebox.chat.encoder import secret_digits
from lucebox.errors import RequestError
from lucebox.pictures import Picture
from lucebox.runtime.images import ImageTokens
from lucebox.timeshare import cooperate

DIGEST_DIGITS = len(str(1 << 256))
_SECRET = secret_digits()
# Splitting by either pattern gives texts and marks in turns, with a text at each end.
MARK = re.compile(f"({_SECRET}[0-9]{{{DIGEST_DIGITS}}})")
# A message's parts are joined by newlines, which belong to no text where a part is a picture.
SPACED_MARK = re.compile(rf"\n?{MARK.pattern}\n?")


class Attachment(NamedTuple):
    picture: Picture
    field: str  # An error names this field of the request.

    @property
    def mark(self) -> str:
        return f"{_SECRET}{int.from_bytes(self.picture.digest):0{DIGEST_DIGITS}}"


Attachments = Mapping[str, Attachment]  # by their marks
NO_ATTACHMENTS: Attachments = MappingProxyType({})


def is_mark(value: object) -> bool:
    return isinstance(value, str) and MARK.fullmatch(value) is not None


def without_marks(text: str) -> str:
    return MARK.sub("", text)


def on_own_lines(marks: Iterable[str]) -> str:
    """Returns the marks with the newlines that `SPACED_MARK` takes."""
    return "".join(f"\n{mark}\n" for mark in marks)


def digest_of(mark: str) -> str:
    """Returns the part of a mark that is the same after a restart."""
    return mark.removeprefix(_SECRET)


def expand_marks(
    text: str, attachments: Attachments, image_tokens: ImageTokens
) -> "Iterator[str | array[int]]":
    """Yields texts and pictures' keys. All text between keys is one piece, as tokens may merge."""
    pending, *rest = MARK.split(text)
    for mark, text_after in zip(rest[::2], rest[1::2], strict=True):
        cooperate()
        for piece in image_tokens.pieces(attachments[mark].picture):
            if isinstance(piece, str):
                pending += piece
            else:
                yield from (pending, piece)
                pending = ""
        pending += text_after
    yield pending


@contextmanager
def blaming_field(field: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{field}: {error}", field, status=error.status) from None
