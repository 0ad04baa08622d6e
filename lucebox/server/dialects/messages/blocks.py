"""Reads one content block of a Messages request as text."""

from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict, Field

from lucebox.chat.conversation import Message, ToolCall
from lucebox.chat.tools.values import to_json
from lucebox.server.dialects.content import ContentPart, content_warnings, join_lines, text_of
from lucebox.server.dialects.fields import RequestModel
from lucebox.server.dialects.images import ImageReader
from lucebox.server.dialects.leniency import OrForeign
from lucebox.server.dialects.messages.tools import MessagesTool
from lucebox.timeshare import cooperate

TYPES_WITHOUT_TEXT = ("thinking", "redacted_thinking", "compaction", "fallback", "mcp_tool_listing")
# A report is a record of what a tool found or did. Each kind has keys of its own.
REPORT_SUFFIXES = ("_result", "_error", "code_execution_output", "browser_state")
HIDDEN_KEYS = ("cache_control", "citations", "encrypted_")
SOURCE_DESCRIPTION = "An image's is base64 of a PNG, JPEG, WebP or GIF. No URL is fetched."


class ChangedTool(RequestModel):
    """A tool is added or removed in mid-conversation by its name, or added by its definition."""

    name: str = ""
    definition: MessagesTool | None = None

    @property
    def tool_name(self) -> str:
        return self.definition.name if self.definition else self.name


class ContentBlock(ContentPart):
    model_config = ConfigDict(extra="allow")  # The other keys are shown if the block is a report.

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[ContentBlock] | ContentBlock" = ""
    source: "str | ContentBlock | None" = Field(None, description=SOURCE_DESCRIPTION)
    data: str = ""
    is_error: bool = False
    status: Any = None
    tool: OrForeign[ChangedTool | None] = None
    tool_changes: "OrForeign[list[ContentBlock]]" = Field(default_factory=list)

    @property
    def is_call(self) -> bool:
        """Besides the client's calls there are those that Anthropic ran, such as `mcp_tool_use`."""
        return self.type.endswith("tool_use")

    @property
    def is_result(self) -> bool:
        return self.type.endswith("tool_result")

    def read_images(self, reader: ImageReader, field: str) -> None:
        super().read_images(reader, field)
        if self._medium != "image":
            return
        source = self.source
        if isinstance(source, ContentBlock) and source.data:
            source.data = reader.from_base64(source.data, f"{field}.source.data")
            return
        url = (source.model_extra or {}).get("url") if isinstance(source, ContentBlock) else source
        mark = reader.from_url(url if isinstance(url, str) else "", f"{field}.source")
        self.source = ContentBlock(type="base64", data=mark)

    def as_reply(self) -> Message:
        """Returns the block as one piece of an assistant's turn."""
        calls = (self._as_call(),) if self.is_call else ()
        return Message("assistant", self.as_text(), self.thinking, calls)

    def as_result(self) -> Message:
        text = self.inner_text()
        if self.is_error or self.status == "failed":
            text = f"Error: {text}"
        elif self.status == "running":
            text = f"Still running: {text}"
        return Message("tool", text, call_id=self.tool_use_id)

    def inner_text(self) -> str:
        return text_of(self._inner_content)

    def as_text(self) -> str:
        text = self._readable_text()
        return super().as_text() if text is None else text

    def warnings(self) -> Iterator[str]:
        details = self.model_extra or {}
        if self._readable_text() is None:
            yield from super().warnings()
        if self._is_report and any(key.startswith("encrypted_") for key in details):
            yield f"the encrypted part of a {self.type} block is left out"
        if details.get("citations") == {"enabled": True}:
            yield "citations are not supported, and the reply has none"
        yield from content_warnings(self._inner_content)
        if isinstance(self.source, ContentBlock):
            yield from content_warnings(self.source._inner_content)

    @property
    def _image(self) -> str:
        return self.source.data if isinstance(self.source, ContentBlock) else ""

    @property
    def _inner_content(self) -> "str | list[ContentBlock]":
        return [self.content] if isinstance(self.content, ContentBlock) else self.content

    @property
    def _is_report(self) -> bool:
        return self.type.endswith(REPORT_SUFFIXES) and not self.is_result

    def _as_call(self) -> ToolCall:
        arguments = self.input if isinstance(self.input, dict) else {}
        return ToolCall(self.name, arguments, self.id)

    def _readable_text(self) -> str | None:
        """Returns None for plain text and for media, which are the same in every dialect."""
        cooperate()
        if self.type in TYPES_WITHOUT_TEXT or self.is_call or self.is_result:
            return ""
        if self._is_report:
            return self._with_details(self.text or self.inner_text())
        match self.type:
            case "tool_reference":
                return f"[the tool {self.tool_name} is available]"
            case "tool_addition" | "tool_removal":
                name = self.tool.tool_name if self.tool else ""
                state = "available" if self.type == "tool_addition" else "no longer available"
                return f"[the tool {name} is {state}]" if name else ""
            case "document" if isinstance(self.source, ContentBlock):
                if self.source.type == "text":
                    return self._with_details(self.source.data)
                if self.source.type == "content":
                    return self._with_details(self.source.inner_text())
        return None

    def _with_details(self, text: str) -> str:
        """Puts a line before the text for each other key, such as a title or an exit status."""
        details = {"source": self.source} if isinstance(self.source, str) else {}
        lines = []
        for key, value in (details | (self.model_extra or {})).items():
            if not key.startswith(HIDDEN_KEYS) and value != "":
                lines.append(f"{key}: {value if isinstance(value, str) else to_json(value)}")
        return join_lines([*lines, text])
