"""Reads a Messages request into a conversation."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, ValidationInfo, model_validator
from starlette.datastructures import Headers

from lucebox.chat.attachments import NO_ATTACHMENTS, Attachments
from lucebox.chat.conversation import Conversation, Message
from lucebox.server.dialects import ignored
from lucebox.server.dialects.content import content_warnings, join_lines
from lucebox.server.dialects.fields import (
    ConversationFields,
    OutputFormat,
    RequestModel,
    StopStrings,
)
from lucebox.server.dialects.ignored import ignored_fields
from lucebox.server.dialects.leniency import OrBlank
from lucebox.server.dialects.messages.blocks import ContentBlock
from lucebox.server.dialects.messages.history import History, InputMessage
from lucebox.server.dialects.messages.tools import MessagesTool, MessagesToolChoice, offered_tools

# Claude Code begins its system prompt with this line. It differs from request to request, so it
# would make every lookup in the prefix cache miss.
BILLING_HEADER = "x-anthropic-billing-header:"
TOOL_STREAMING_BETA = "fine-grained-tool-streaming-"


class ContextEdit(RequestModel):
    type: str = ""
    keep: Any = None

    def warnings(self) -> Iterator[str]:
        if self.keep not in ("all", {"type": "all"}):  # Claude Code asks to keep all thinking.
            yield f"the context_management edit '{self.type}' is not applied"


class ContextManagement(RequestModel):
    edits: list[ContextEdit] = []

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_list(cls, data: Any) -> Any:
        """Gateways pass OpenAI's form of this field on, which is only the list."""
        return {"edits": data} if isinstance(data, list) else data


class MessagesRequest(ConversationFields):
    system: str | list[ContentBlock] = ""
    messages: list[InputMessage] = Field(min_length=1)
    stop_sequences: StopStrings = []
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    output_format: OutputFormat | None = None  # This is the older place of output_config.format.
    context_management: OrBlank[ContextManagement] = Field(default_factory=ContextManagement)
    _has_streaming_beta: bool = False

    @model_validator(mode="after")
    def _read_betas(self, info: ValidationInfo) -> Self:
        if isinstance(info.context, Headers):
            betas = ",".join(info.context.getlist("anthropic-beta")).split(",")
            self._has_streaming_beta = any(
                beta.strip().startswith(TOOL_STREAMING_BETA) for beta in betas
            )
        return self

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        yield from ignored_fields(self, ignored.IN_MESSAGES)
        yield from content_warnings(self.system)
        history = History(self.messages)
        for edit in self.context_management.edits:
            yield from edit.warnings()
        yield from offered_tools(history.tools(self.tools)).warnings
        yield from history.warnings()

    def conversation(
        self, streams_calls: bool = False, attachments: Attachments = NO_ATTACHMENTS
    ) -> Conversation:
        """`streams_calls` is the server's setting, which holds for a streamed request."""
        history = History(self.messages)
        messages = list(history.messages())
        if system_prompt := self._system_prompt():
            messages.insert(0, Message("system", system_prompt))
        streams_by_default = streams_calls or self._has_streaming_beta
        offered = offered_tools(history.tools(self.tools)).tools
        tools = [tool.as_tool(self.stream, streams_by_default) for tool in offered]
        output_format = self.output_config.format or self.output_format
        return Conversation(
            messages=tuple(messages),
            tools=tuple(tool for tool in tools if tool),
            tool_choice=self.tool_choice.as_choice(offered),
            reply_schema=output_format.reply_schema() if output_format else None,
            thinking=self.requested_thinking(),
            template_variables=self.template_variables(),
            continues=True,
            decoding=self.decoding(extra_stop=self.stop_sequences),
            attachments=attachments,
        )

    def _system_prompt(self) -> str:
        if isinstance(self.system, str):
            return _without_billing_header(self.system)
        return join_lines(_without_billing_header(block.as_text()) for block in self.system)


def _without_billing_header(text: str) -> str:
    if not text.startswith(BILLING_HEADER):
        return text
    _, _, rest = text.partition("\n")
    return rest
