"""How images stand in a prompt.

A row that takes an image's embedding has a negative token, its key, which is a hash of the image
and of the row's place in it. So every cache of tokens tells images apart without knowing of them.
"""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import shake_256
from typing import NamedTuple

import numpy as np

from lucebox.engine import ImageSpan
from lucebox.models.vision import Grid, Tower, Vectors
from lucebox.pictures import Picture
from lucebox.timeshare import cooperate

SIGN_BIT = np.int32(-(2**31))
SURE_KEYS = 4  # A key has 31 bits, so two images can have their first keys in common.


def sure_length(tokens: bytes, matched: int) -> int:
    """Returns how many of these tokens are surely another prompt's, if `matched` equal them."""
    keys = memoryview(tokens).cast("i")
    if matched < len(keys) and keys[matched] < 0:
        for start in range(matched, max(-1, matched - SURE_KEYS), -1):
            if not start or keys[start - 1] >= 0:
                return start
    return matched


class PromptImage(NamedTuple):
    """One picture of a prompt. Its embeddings fill its spans in order."""

    picture: Picture
    spans: tuple[ImageSpan, ...]

    @property
    def start(self) -> int:
        return self.spans[0].start

    @property
    def end(self) -> int:
        return self.spans[-1].end


class ReadyImage(NamedTuple):
    image: PromptImage
    embeddings: Vectors
    row_token: int  # which the engine takes in place of each key

    def embeddings_between(self, start: int, end: int) -> Vectors:
        """Returns the embeddings of its rows that lie between two positions."""
        return self.embeddings[self._rows_before(start) : self._rows_before(end)]

    def _rows_before(self, position: int) -> int:
        return sum(max(0, min(position, span.end) - span.start) for span in self.image.spans)


class ImageTokens:
    """Turns pictures into their keys, and finds those again. Any thread may call it."""

    def __init__(self, tower: Tower, identity: str) -> None:
        """`identity` names all that the embeddings depend on, apart from the picture."""
        self.tower = tower
        self.identity = identity

    def pieces(self, picture: Picture) -> "list[str | array[int]]":
        """Returns what stands for a picture in a prompt: control tokens as text, and keys."""
        layout = self.tower.layout(picture.size)
        return [
            piece if isinstance(piece, str) else self._keys(picture, index, piece)
            for index, piece in enumerate(layout)
        ]

    def locate(self, prompt: Sequence[int], pictures: Iterable[Picture]) -> list[PromptImage]:
        """Finds the pictures in a prompt. Raises a KeyError if it has keys of any other."""
        tokens = np.asarray(prompt, np.int32)
        edges = np.flatnonzero(np.diff(tokens < 0, prepend=False, append=False))
        runs = iter(edges.reshape(-1, 2).tolist())
        by_first_keys = {}
        for picture in set(pictures):
            cooperate()
            grids = self._grids(picture)
            by_first_keys[self._keys(picture, *grids[0]).tobytes()] = picture, grids

        images = []
        for start, end in runs:
            cooperate()
            picture, grids = by_first_keys[tokens[start:end].tobytes()]
            starts = [start, *(next(runs)[0] for _ in grids[1:])]
            spans = [
                ImageSpan(start, *grid, self.tower.is_bidirectional)
                for start, (_, grid) in zip(starts, grids, strict=True)
            ]
            images.append(PromptImage(picture, tuple(spans)))
        return images

    def _grids(self, picture: Picture) -> list[tuple[int, Grid]]:
        """Returns each grid with its index in the layout."""
        layout = enumerate(self.tower.layout(picture.size))
        return [(index, piece) for index, piece in layout if isinstance(piece, Grid)]

    def _keys(self, picture: Picture, index: int, grid: Grid) -> "array[int]":
        source = shake_256(repr((self.identity, picture.digest, index, grid)).encode())
        hashes = np.frombuffer(source.digest(SIGN_BIT.nbytes * grid.cells), np.int32)
        return array("i", (hashes | SIGN_BIT).tobytes())
