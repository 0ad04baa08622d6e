"""A history may have calls of tools that are not served here. The model still reads them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import model_validator

from lucebox.chat.conversation import Message, ToolCall
from lucebox.server.dialects.fields import arguments_of, join_lines
from lucebox.server.dialects.responses.tool_items import CallItem, ResultItem, ToolItem
from lucebox.server.dialects.responses.tools import flat_name

DATA_URL = re.compile(r"data:[\w/+.-]*;base64,")
MEDIA_PLACEHOLDER = "[media omitted: this model reads only text]"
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


class HostedItem(ToolItem):
    """Each tool has fields of its own, which the model gets as JSON."""

    @model_validator(mode="before")
    @classmethod
    def _drop_media(cls, fields: Any) -> Any:
        return _without_media(fields)

    def warnings(self) -> Iterator[str]:
        if MEDIA_PLACEHOLDER in self.result():
            yield f"media in {self.type} is replaced by a placeholder: the model reads only text"

    def call(self) -> ToolCall:
        arguments = {
            name: value
            for name, value in (self.model_extra or {}).items()
            if name not in RESULT_FIELDS and name not in BOOKKEEPING_FIELDS
        }
        return ToolCall(self.type.removesuffix("_call"), arguments, self.call_id)

    def result(self) -> str:
        fields = self.model_extra or {}
        texts = {name: _as_text(fields[name]) for name in RESULT_FIELDS if fields.get(name)}
        if "error" in texts:
            texts["error"] = f"Error: {texts['error']}"
        return join_lines(texts.values())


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
        return ToolCall(name, arguments_of(self.arguments), self.call_id)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _without_media(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_media(member) for member in value]
    if isinstance(value, dict):
        if value.get("type") == "image_generation_call" and value.get("result"):
            return value | {"result": MEDIA_PLACEHOLDER}  # This one is bare base64.
        return {key: _without_media(member) for key, member in value.items()}
    is_data_url = isinstance(value, str) and DATA_URL.match(value)
    return MEDIA_PLACEHOLDER if is_data_url else value
