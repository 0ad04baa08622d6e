"""The image files that clients send."""

from dataclasses import dataclass, field
from hashlib import sha256
from io import BytesIO
from typing import NamedTuple, Self

from PIL import Image


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class Picture:
    digest: bytes  # of the file
    size: Size  # in pixels, once it is upright
    data: bytes = field(compare=False, repr=False)

    @classmethod
    def from_file(cls, data: bytes) -> Self:
        return cls(sha256(data).digest(), Size(*Image.open(BytesIO(data)).size), data)

    def decode(self) -> Image.Image:
        """Returns its pixels as RGB."""
        return Image.open(BytesIO(self.data)).convert("RGB")
