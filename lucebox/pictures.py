"""The image files that clients send: their size from the header, and their pixels once needed."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from io import BytesIO
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

from cachetools import LRUCache
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from lucebox.errors import RequestError
from lucebox.timeshare import stand_aside

MAX_FILE_BYTES = 32 << 20
MAX_PIXELS = 52_000_000  # A phone's camera of 50 megapixels gives a little more than that.
MAX_SIDE = 65_535  # JPEG allows no more, and scaling takes 50 bytes for each pixel of a side.
MAX_JPEG_SCANS = 1000  # Each is a pass over all pixels, and encoders write about ten.
MAX_REMEMBERED_FILES = 1 << 15
MAX_WAITING_PICTURES = 256  # These have been decoded for their check, and not yet been encoded.
MAX_WAITING_PIXELS = 64 << 20  # Each takes four bytes.

# Some of Pillow's other readers start programs, such as Ghostscript.
MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp", "GIF": "image/gif"}
FORMAT_NAMES = "PNG, JPEG, WebP or GIF"
JPEG_SCAN = b"\xff\xda"
PNG_EXIF = b"eXIf"
PNG_LENGTH_BYTES = 4
LEVELS_PER_BYTE = 256

# These make a picture upright, for each value of EXIF's orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS_TURNS = [TURNS[orientation] for orientation in (5, 6, 7, 8)]

# Editors write more than Pillow's 1 MiB of history. Its limit on the sum of all text still holds.
PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20
# malloc gives a photo back to the system if it is one block, but would keep Pillow's usual 16 MiB.
Image.core.set_block_size(256 << 20)  # type: ignore[attr-defined]


class Size(NamedTuple):
    width: int
    height: int


class _Header(NamedTuple):
    size: Size
    turn: Image.Transpose | None
    media_type: str


# One file is open at a time, since decoding takes up to 16 bytes for each pixel.
_decoder_lock = threading.Lock()
_cache_lock = threading.Lock()
_sound_files: LRUCache[bytes, _Header] = LRUCache(MAX_REMEMBERED_FILES)  # by digest
# Pixels go with their picture, since one in a cached prefix never reaches the encoder.
_waiting_pixels: "WeakKeyDictionary[Picture, Image.Image]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Picture:
    """Any thread may call a picture. Its methods raise a RequestError for a fault of the file."""

    digest: bytes  # of the file
    data: bytes = field(compare=False, repr=False)
    _header: _Header = field(compare=False)

    @classmethod
    def from_file(cls, data: bytes) -> Self:
        """Decodes no pixel."""
        if len(data) > MAX_FILE_BYTES:
            raise RequestError(f"the image is larger than {MAX_FILE_BYTES >> 20} MiB", status=413)
        digest = sha256(data).digest()
        return cls(digest, data, _known_header(digest) or _read_header(data))

    @property
    def size(self) -> Size:
        """In pixels, once it is upright."""
        return self._header.size

    @property
    def media_type(self) -> str:
        return self._header.media_type

    def check(self) -> None:
        """Decodes a file that was never seen before, and keeps its pixels for `decode`.

        Pixels that find no room would be decoded twice, so then `decode` is the file's only check.
        """
        if _known_header(self.digest):
            return
        with _decoding():
            # Another request may have had the same file.
            if not _known_header(self.digest) and _has_room_for(self):
                pixels = self._read_pixels()
                with _cache_lock:
                    _waiting_pixels[self] = pixels

    def decode(self) -> Image.Image:
        """Returns its pixels as RGB, upright and on white. Of an animation it takes the start."""
        with _decoding(f"the image of {len(self.data)} bytes"):
            with _cache_lock:
                pixels = _waiting_pixels.pop(self, None)
            return self._read_pixels() if pixels is None else pixels

    def drop_pixels(self) -> None:
        """Whoever keeps a picture beyond its request calls this."""
        with _cache_lock:
            _waiting_pixels.pop(self, None)

    def _read_pixels(self) -> Image.Image:
        pixels = _as_rgb(_open(self.data))
        with _cache_lock:
            _sound_files[self.digest] = self._header
        return pixels if self._header.turn is None else pixels.transpose(self._header.turn)


def _has_room_for(picture: Picture) -> bool:
    with _cache_lock:
        sizes = [each.size for each in (*_waiting_pixels, picture)]
    pixel_count = sum(width * height for width, height in sizes)
    return len(sizes) <= MAX_WAITING_PICTURES and pixel_count <= MAX_WAITING_PIXELS


def _known_header(digest: bytes) -> _Header | None:
    with _cache_lock:
        return _sound_files.get(digest)


@contextmanager
def _decoding(subject: str = "the image") -> Iterator[None]:
    """Waits for the decoder, and puts its failures down to the file."""
    stand_aside()
    # Pillow warns of odd metadata and of large sizes, neither of which is news for the log.
    with _decoder_lock, warnings.catch_warnings(action="ignore"):
        try:
            yield
        except (RequestError, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise _too_many_pixels_error() from None
        except UnidentifiedImageError:
            raise RequestError(f"the data is no {FORMAT_NAMES} image, or is damaged") from None
        except Exception as error:  # Pillow's readers raise errors of many types.
            raise RequestError(f"{subject} is damaged: {error}") from None


def _too_many_pixels_error() -> RequestError:
    return RequestError(f"the image has more than {MAX_PIXELS} pixels", status=413)


def _open(data: bytes) -> Image.Image:
    return Image.open(BytesIO(data), formats=list(MEDIA_TYPES))


def _read_header(data: bytes) -> _Header:
    with _decoding():
        image = _open(data)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise _too_many_pixels_error()
        if max(width, height) > MAX_SIDE:
            raise RequestError(f"a side of the image has more than {MAX_SIDE} pixels", status=413)
        # Cameras add a preview or a depth map to a JPEG, which then has a format name of its own.
        name = "JPEG" if image.format == "MPO" else str(image.format)
        if name == "JPEG" and data.count(JPEG_SCAN) > MAX_JPEG_SCANS:
            raise RequestError(f"the image has more than {MAX_JPEG_SCANS} scans", status=413)
        turn = _turn_of(image, data)
    size = Size(height, width) if turn in SIDEWAYS_TURNS else Size(width, height)
    return _Header(size, turn, MEDIA_TYPES[name])


def _turn_of(image: Image.Image, data: bytes) -> Image.Transpose | None:
    """A PNG's EXIF may follow its pixels, which its own `getexif` would decode to get there."""
    if image.format == "PNG" and "exif" not in image.info and (at := data.rfind(PNG_EXIF)) > 0:
        length = int.from_bytes(data[at - PNG_LENGTH_BYTES : at])
        start = at + len(PNG_EXIF)
        image.info["exif"] = data[start : start + length]
    with suppress(Exception):  # Viewers show a picture whose metadata is damaged.
        return TURNS.get(Image.Image.getexif(image)[ExifTags.Base.Orientation])
    return None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":
        image = _with_8_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _with_8_bits(grey: Image.Image) -> Image.Image:
    """Keeps each level's high byte, as Pillow does for colours. Its `convert` would clip."""
    high_bytes = Image.frombytes("L", grey.size, grey.tobytes(), "raw", "L;16")
    if (clear := grey.info.get("transparency")) is not None:
        high_bytes.info["transparency"] = clear // LEVELS_PER_BYTE
    return high_bytes
