"""Reads the images of a request, and leaves a mark in the body in place of each one's data."""

import binascii
import re
import threading
import weakref
from collections import deque
from collections.abc import Iterable

from pydantic import BaseModel

from lucebox.chat.attachments import Attachment, blaming_field, is_mark
from lucebox.errors import RequestError
from lucebox.loader.vision import Vision
from lucebox.pictures import Picture
from lucebox.timeshare import cooperate

MAX_IMAGES = 4096  # An agent resends every old screenshot, so the context should end first.
MAX_HELD_BYTES = 512 << 20
PICTURE_OVERHEAD_BYTES = 1000  # Python's objects for one picture take about this much.

BASE64_URL = re.compile(r"\s*data:[^,]{0,256};\s*base64,", re.IGNORECASE)
FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
BASE64_GROUP = 4
NOT_FETCHED = (
    "the daemon fetches no URL and reads no file: send the image's own bytes, "
    "as in data:image/png;base64,iVBORw0..."
)


class _HeldPictures:
    """Requests and stored responses share one copy of each file, and the sum of all is bounded."""

    def __init__(self) -> None:
        self._by_digest: weakref.WeakValueDictionary[bytes, Picture] = weakref.WeakValueDictionary()
        self._bytes = 0
        self._freed: deque[int] = deque()  # The collector adds to this, so it can take no lock.
        self._lock = threading.Lock()

    def share(self, picture: Picture) -> Picture:
        size = len(picture.data) + PICTURE_OVERHEAD_BYTES
        with self._lock:
            if held := self._by_digest.get(picture.digest):
                return held
            while self._freed:
                self._bytes -= self._freed.pop()
            if self._bytes + size > MAX_HELD_BYTES:
                raise RequestError("too many images are waiting to be read", status=503)
            self._bytes += size
            self._by_digest[picture.digest] = picture
            weakref.finalize(picture, self._freed.append, size)
        return picture


_held_pictures = _HeldPictures()


class WithImages:
    """A part of a body that may hold images."""

    def read_images(self, reader: "ImageReader", field: str) -> None:
        """Is called only for a model with vision. `field` is the part's place in the request."""
        raise NotImplementedError


class ImageReader:
    """A reader serves one request. For a model without vision it leaves the body as it is."""

    def __init__(self, vision: Vision | None) -> None:
        self.attachments: dict[str, Attachment] = {}
        self._vision = vision
        self._count = 0
        self._is_reading_stored = False

    def read(self, part: object, field: str = "") -> None:
        """Calls `read_images` on all within a body, or within the part that `field` names."""
        if not self._vision:
            return
        members: list[tuple[str | int, object]] = []
        if isinstance(part, list):
            members += enumerate(part)
        elif isinstance(part, BaseModel):
            members += vars(part).items()
            if isinstance(part, WithImages):
                part.read_images(self, field)
        for name, member in members:
            cooperate()
            if member and isinstance(member, list | BaseModel):
                self.read(member, f"{field}.{name}" if field else str(name))

    def read_stored(self, item: BaseModel, attachments: Iterable[Attachment], field: str) -> None:
        """Another model may have read the item first: one with another tower, or with none.

        The second has kept no image, so its placeholders stay.
        """
        for attachment in attachments:
            self.attachments[attachment.mark] = attachment
            if self._vision:
                with blaming_field(field):
                    self._vision.tower.layout(attachment.picture.size)
        self._is_reading_stored = True
        try:
            self.read(item, field)
        finally:
            self._is_reading_stored = False

    def from_url(self, url: str, field: str) -> str:
        """Returns the mark of the picture in a data URL."""
        if not self._is_reading_stored and not is_mark(url) and not BASE64_URL.match(url):
            raise RequestError(f"{field}: {_fault_of(url)}", field)
        return self.from_base64(url, field)

    def from_base64(self, text: str, field: str) -> str:
        """Returns the picture's mark. A stored item has marks already, which stay."""
        assert self._vision
        self._count += 1
        if self._count > MAX_IMAGES:
            raise RequestError(f"there are more than {MAX_IMAGES} images", status=413)
        if self._is_reading_stored or is_mark(text):
            return text
        with blaming_field(field):
            picture = Picture.from_file(_decoded(text))
            self._vision.tower.layout(picture.size)  # It raises for a shape that it cannot take.
        attachment = Attachment(_held_pictures.share(picture), field)
        self.attachments.setdefault(attachment.mark, attachment)
        return attachment.mark


def read_images(vision: Vision | None, body: BaseModel) -> dict[str, Attachment]:
    reader = ImageReader(vision)
    reader.read(body)
    return reader.attachments


def data_url(picture: Picture) -> str:
    data = binascii.b2a_base64(picture.data, newline=False).decode()
    return f"data:{picture.media_type};base64,{data}"


def _fault_of(url: str) -> str:
    if not url:
        return f"this field has no image, and {NOT_FETCHED}"
    return "a data URL must hold base64" if url.startswith("data:") else NOT_FETCHED


def _decoded(text: str) -> bytes:
    """Takes base64 as programs write it: in lines, unpadded, URL-safe or percent-encoded."""
    if header := BASE64_URL.match(text):
        text = text[header.end() :]
    try:
        digits = _without_percent_escapes(text.encode("ascii"))
        digits = digits.translate(FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        padding = b"=" * (-len(digits) % BASE64_GROUP)
        return binascii.a2b_base64(digits + padding, strict_mode=True)
    except ValueError:
        raise RequestError("the image is not valid base64") from None


def _without_percent_escapes(digits: bytes) -> bytes:
    """`unquote` would make an object for each escape, and hold the GIL meanwhile."""
    if b"%" in digits:
        for character in b"+/=\r\n":
            for escape in (b"%%%02X" % character, b"%%%02x" % character):
                cooperate()
                digits = digits.replace(escape, bytes([character]))
    return digits
