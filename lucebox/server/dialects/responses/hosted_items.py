"""A history may have calls of tools that are not served here. The model still reads them."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lucebox.chat.attachments import is_mark
from lucebox.chat.conversation import Message, ToolCall
from lucebox.server.dialects.content import VisionFlag, join_lines, placeholder, placeholder_warning
from lucebox.server.dialects.fields import arguments_of
from lucebox.server.dialects.images import ImageReader, WithImages
from lucebox.server.dialects.responses.tool_items import CallItem, ResultItem, ToolItem
from lucebox.server.dialects.responses.tools import flat_name
from lucebox.timeshare import cooperate

DATA_URL = re.compile(r"data:[\w/+.-]*;base64,")
# Nothing declares that such a URL is meant as an image, so an SVG or a BMP is just other media.
IMAGE_URL = re.compile(r"data:image/(png|jpe?g|webp|gif);")
RESULT_FIELDS = ("output", "outputs", "result", "results", "error")
# Any other field of a call is one of its arguments.
BOOKKEEPING_FIELDS = (
    "caller",
    "container_id",
    "created_by",
    "execution",
    "fingerprint",
    "internal_chat_message_metadata_passthrough",
    "pending_safety_checks",
)


class HostedItem(ToolItem, WithImages):
    """Each tool has fields of its own, which the model gets as JSON."""

    model_has_vision: VisionFlag = False

    def read_images(self, reader: ImageReader, field: str) -> None:
        def mark_if_image(place: str, url: str) -> str:
            return reader.from_url(url, place) if IMAGE_URL.match(url) else url

        self.model_has_vision = True
        fields = self.model_extra or {}
        if self._has_bare_image:
            fields["result"] = reader.from_base64(str(fields["result"]), f"{field}.result")
        output = fields.get("output")
        if isinstance(output, dict) and output.get("type") == "computer_screenshot":
            url = str(output.get("image_url") or "")
            if url or output.get("file_id"):  # Clients empty their old screenshots to save room.
                output["image_url"] = reader.from_url(url, f"{field}.output.image_url")
        for name in filter(fields.get, RESULT_FIELDS):
            fields[name] = _replace_media(fields[name], partial(mark_if_image, f"{field}.{name}"))

    def warnings(self) -> Iterator[str]:
        if self._placeholder in self.result():
            yield placeholder_warning(f"media in {self.type}", self.model_has_vision)

    def as_json(self) -> dict[str, Any]:
        declared: dict[str, Any] = self._without_media(super().as_json())
        return declared | self._own_fields()

    def call(self) -> ToolCall:
        arguments = {
            name: value
            for name, value in self._own_fields().items()
            if name not in RESULT_FIELDS and name not in BOOKKEEPING_FIELDS
        }
        return ToolCall(self.type.removesuffix("_call"), arguments, self.call_id)

    def result(self) -> str:
        fields = self._own_fields()
        texts = {name: _as_text(fields[name]) for name in RESULT_FIELDS if fields.get(name)}
        if "error" in texts:
            texts["error"] = f"Error: {texts['error']}"
        return join_lines(texts.values())

    def _own_fields(self) -> dict[str, Any]:
        """Returns them with a placeholder for all media that has not been read as an image."""
        fields: dict[str, Any] = self._without_media(self.model_extra or {})
        if self._has_bare_image:
            fields["result"] = self._placeholder
        return fields

    def _without_media(self, value: Any) -> Any:
        return _replace_media(value, lambda _: self._placeholder)

    @property
    def _has_bare_image(self) -> bool:
        """This one tool gives base64 that is no data URL."""
        result = (self.model_extra or {}).get("result")
        return self.type == "image_generation_call" and bool(result) and not is_mark(result)

    @property
    def _placeholder(self) -> str:
        return placeholder("media", self.model_has_vision)


class HostedCall(HostedItem, CallItem):
    """The result of this call is an item of its own."""


class HostedResult(HostedItem, ResultItem):
    pass


class AnsweredCall(HostedItem):
    """This item is both a call and its result."""

    def messages(self) -> list[Message]:
        call = self.call()
        result = self.result()
        if not call.arguments and not result:
            return []
        return [
            Message("assistant", calls=(call,)),
            Message("tool", result or f"[{self.status}]", call_id=self.call_id),
        ]


class McpCall(AnsweredCall):
    server_label: str = ""
    name: str = ""
    arguments: str | dict[str, Any] = ""

    def call(self) -> ToolCall:
        name = flat_name(self.server_label, self.name)
        return ToolCall(name, arguments_of(self._without_media(self.arguments)), self.call_id)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _replace_media(value: Any, replacement: Callable[[str], str]) -> Any:
    cooperate()
    if isinstance(value, list):
        return [_replace_media(member, replacement) for member in value]
    if isinstance(value, dict):
        return {key: _replace_media(member, replacement) for key, member in value.items()}
    is_data_url = isinstance(value, str) and DATA_URL.match(value)
    return replacement(value) if is_data_url else value
