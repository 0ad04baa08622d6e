"""The parts that a message's content is made of, and their text."""

from collections.abc import Iterable, Iterator
from typing import Annotated

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from lucebox.chat.attachments import is_mark
from lucebox.chat.engine import ChatEngine
from lucebox.server.dialects.fields import RequestModel
from lucebox.server.dialects.images import ImageReader, WithImages
from lucebox.server.dialects.leniency import OrForeign
from lucebox.server.served import ServedModel

TEXT_PART_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
MAY_BE_IMAGES = ("image content ", "media in ")  # Warnings of their placeholders start so.
IMAGE_URL_DESCRIPTION = "A base64 data URL of a PNG, JPEG, WebP or GIF. No other URL is fetched."

# `read_images` sets this. As a private attribute, it would make each part dearer to build.
VisionFlag = Annotated[SkipJsonSchema[OrForeign[bool]], Field(exclude=True)]


def readable_media(has_vision: bool) -> str:
    return "text and images" if has_vision else "text"


def placeholder(medium: str, has_vision: bool) -> str:
    return f"[{medium} omitted: this model reads only {readable_media(has_vision)}]"


def placeholder_warning(subject: str, has_vision: bool) -> str:
    readable = readable_media(has_vision)
    return f"{subject} is replaced by a placeholder: the model reads only {readable}"


def explain_warning(served: ServedModel, warning: str) -> str:
    """Adds why the model saw no image. That may name a path, so it is only for the log."""
    no_vision = served.model.no_vision if isinstance(served, ChatEngine) else None
    if no_vision and warning.startswith(MAY_BE_IMAGES):
        return f"{warning} ({no_vision.reason})"
    return warning


class ContentPart(RequestModel, WithImages):
    """A piece of a message's content."""

    type: str = "text"
    text: str = ""
    refusal: str = ""
    model_has_vision: VisionFlag = False

    def read_images(self, reader: ImageReader, field: str) -> None:
        self.model_has_vision = True

    def as_text(self) -> str:
        if self.type in TEXT_PART_TYPES:
            return self.text
        if is_mark(self._image):
            return self._image
        return self.refusal or placeholder(self._medium, self.model_has_vision)

    def warnings(self) -> Iterator[str]:
        if self.type not in TEXT_PART_TYPES and not self.refusal and not is_mark(self._image):
            yield placeholder_warning(f"{self._medium} content", self.model_has_vision)

    @property
    def _image(self) -> str:
        """The text in which its dialect sends an image. Once that has been read, it is a mark."""
        return ""

    @property
    def _medium(self) -> str:
        return self.type.removeprefix("input_").removesuffix("_url")


class ImageUrl(RequestModel):
    url: str = Field("", description=IMAGE_URL_DESCRIPTION)
    detail: OrForeign[str] = "auto"


class OpenAIPart(ContentPart):
    """Chat nests an image's URL in an object, and Responses does not. Clients mix them up."""

    image_url: OrForeign[str | ImageUrl] = Field(
        "", description=IMAGE_URL_DESCRIPTION, exclude_if=lambda url: not is_mark(url)
    )
    detail: OrForeign[str] = "auto"

    def read_images(self, reader: ImageReader, field: str) -> None:
        super().read_images(reader, field)
        if self._medium != "image":
            return
        url = self.image_url
        field += ".image_url"
        if isinstance(url, ImageUrl):
            self.detail = url.detail
            url = url.url
            field += ".url"
        self.image_url = reader.from_url(url, field)

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if self.detail == "low" and is_mark(self._image):
            yield "an image's detail is ignored: the server's --image-max-tokens sets it"

    @property
    def _image(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else ""


def join_lines(texts: Iterable[str]) -> str:
    """Joins the texts that are not empty."""
    return "\n".join(text for text in texts if text)


def text_of(content: str | Iterable[ContentPart]) -> str:
    if isinstance(content, str):
        return content
    return join_lines(part.as_text() for part in content)


def content_warnings(content: str | Iterable[ContentPart]) -> Iterator[str]:
    """Yields a warning for each part that `text_of` replaces by a placeholder."""
    if not isinstance(content, str):
        for part in content:
            yield from part.warnings()
