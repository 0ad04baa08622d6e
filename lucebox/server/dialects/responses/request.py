"""Reads a Responses request into a conversation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from lucebox.chat.attachments import NO_ATTACHMENTS, Attachments
from lucebox.chat.conversation import Conversation, Decoding, Message, ToolChoice
from lucebox.engine import MAX_TOP
from lucebox.errors import RequestError
from lucebox.server.dialects import ignored
from lucebox.server.dialects.fields import ConversationFields, OutputFormat, RequestModel
from lucebox.server.dialects.hosted_tools import uncallable_error
from lucebox.server.dialects.ignored import ignored_fields
from lucebox.server.dialects.leniency import OrBlank
from lucebox.server.dialects.responses.history import InputItem, added_tools, messages_of
from lucebox.server.dialects.responses.items import Item, MessageItem
from lucebox.server.dialects.responses.tools import (
    ClientTools,
    ResponsesTool,
    ResponsesToolChoice,
    client_tools,
    tool_warnings,
)
from lucebox.timeshare import cooperate

INCLUDE_LOGPROBS = "message.output_text.logprobs"


class TextOptions(RequestModel):
    format: OutputFormat = Field(default_factory=OutputFormat)


class PromptCacheOptions(RequestModel):
    prewarm: bool = False


class ResponsesRequest(ConversationFields):
    instructions: str | None = None
    input: str | list[InputItem] | None = None
    tools: list[ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    truncation: OrBlank[Literal["auto", "disabled"]] = "disabled"
    include: OrBlank[list[str]] = []
    top_logprobs: OrBlank[Annotated[int, Field(ge=0, le=MAX_TOP)]] = 0
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = {}
    background: Literal[False] = False
    prompt_cache_options: OrBlank[PromptCacheOptions] = Field(default_factory=PromptCacheOptions)

    @property
    def shows_reasoning(self) -> bool:
        return self.reasoning is not None and self.reasoning.summary not in (None, "none")

    @property
    def triggers_compaction(self) -> bool:
        items = self.input
        return isinstance(items, list) and bool(items) and items[-1].type == "compaction_trigger"

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        yield from ignored_fields(self, ignored.IN_RESPONSES)
        yield from tool_warnings(self.tools)
        for item in self.input_items():
            cooperate()
            yield from item.warnings()

    def input_items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [MessageItem(role="user", content=self.input)]
        if self.input is not None:
            return self.input[:-1] if self.triggers_compaction else self.input
        if not self.previous_response_id:
            raise RequestError("input is required without previous_response_id", "input")
        return []

    def client_tools(self, history: Sequence[Item]) -> ClientTools:
        return client_tools([*self.tools, *added_tools(history)])

    def conversation(
        self,
        history: Sequence[Item],
        streams_calls: bool = False,
        attachments: Attachments = NO_ATTACHMENTS,
    ) -> Conversation:
        """`history` is the previous response's items, if any, and then this request's."""
        instructions = (Message("system", self.instructions),) if self.instructions else ()
        tools = self.client_tools(history)
        return Conversation(
            messages=(*instructions, *messages_of(history)),
            tools=tuple(tool.as_tool(streams_calls) for tool in tools.values()),
            tool_choice=self._tool_choice(tools),
            reply_schema=self.text.format.reply_schema(),
            thinking=self.requested_thinking(),
            template_variables=self.template_variables(),
            decoding=self._decoding(),
            attachments=attachments,
        )

    def _decoding(self) -> Decoding:
        wants_logprobs = self.top_logprobs > 0 or INCLUDE_LOGPROBS in self.include
        decoding = self.decoding(logprobs=self.top_logprobs if wants_logprobs else None)
        return replace(decoding, max_tokens=0) if self.prompt_cache_options.prewarm else decoding

    def _tool_choice(self, tools: ClientTools) -> ToolChoice:
        if self.tool_choice == "required" and self.tools and not tools:
            raise uncallable_error(self.tools[0].type)
        if isinstance(self.tool_choice, str):
            return ToolChoice(self.tool_choice, None, self.parallel_tool_calls)
        return self.tool_choice.as_choice(tools, self.parallel_tool_calls)
