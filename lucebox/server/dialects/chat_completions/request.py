"""Reads a Chat Completions request into a conversation."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from lucebox.chat.attachments import NO_ATTACHMENTS, Attachments
from lucebox.chat.conversation import Conversation, ToolChoice
from lucebox.engine import MAX_TOP
from lucebox.errors import RequestError
from lucebox.server.dialects import ignored
from lucebox.server.dialects.chat_completions.history import ChatMessage, read_history
from lucebox.server.dialects.chat_completions.tools import (
    AllowedToolsChoice,
    ChatTool,
    FunctionDefinition,
    definitions_of,
)
from lucebox.server.dialects.choices import ChoiceFields
from lucebox.server.dialects.custom_tools import grammar_warning
from lucebox.server.dialects.fields import ConversationFields, OutputFormat
from lucebox.server.dialects.hosted_tools import left_out_warning, uncallable_error
from lucebox.server.dialects.ignored import ignored_fields
from lucebox.server.dialects.leniency import OrBlank


class ChatRequest(ConversationFields, ChoiceFields):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[ChatTool] = []
    tool_choice: Literal["auto", "none", "required"] | ChatTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[FunctionDefinition] = []
    function_call: OrBlank[Literal["auto", "none", "required"] | FunctionDefinition] = "auto"
    response_format: OutputFormat = Field(default_factory=OutputFormat)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP)
    continue_final_message: OrBlank[bool] = True

    @property
    def is_legacy(self) -> bool:
        """A client that sends only `functions` reads one `function_call`, and no `tool_calls`."""
        return bool(self.functions) and not definitions_of(self.tools)

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        yield from ignored_fields(self, ignored.IN_CHAT)
        is_continued = self.continue_final_message and self.messages[-1].role == "assistant"
        yield from ignored_fields(self, {"add_generation_prompt": (not is_continued,)})
        if self.tools and not self.functions and self.function_call != "auto":
            yield "function_call is ignored without functions: send tool_choice"
        for tool in self.tools:
            if not tool.is_served:
                yield left_out_warning(tool.type)
            elif tool.custom and tool.custom.format.grammar.definition:
                yield grammar_warning(tool.custom.name)
        for message in self.messages:
            yield from message.warnings()

    def conversation(
        self, streams_calls: bool = False, attachments: Attachments = NO_ATTACHMENTS
    ) -> Conversation:
        """`streams_calls` is the server's setting, which holds for a streamed request."""
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        # A legacy call has no index, so a call that is given up could not be told from the next.
        streamed = streams_calls and self.stream and not self.is_legacy
        definitions = [*definitions_of(self.tools), *self.functions]
        return Conversation(
            messages=tuple(read_history(self.messages)),
            tools=tuple(definition.as_tool(streamed) for definition in definitions),
            tool_choice=self._tool_choice(),
            reply_schema=self.response_format.reply_schema(),
            thinking=self.requested_thinking(),
            template_variables=self.template_variables(),
            continues=self.continue_final_message,
            decoding=self.decoding(logprobs=self.top_logprobs if self.logprobs else None),
            attachments=attachments,
        )

    def _tool_choice(self) -> ToolChoice:
        uses_function_call = self.functions and self.tool_choice == "auto"
        choice = self.function_call if uses_function_call else self.tool_choice
        parallel = self.parallel_tool_calls and not self.is_legacy
        if (
            choice == "required"
            and self.tools
            and not (definitions_of(self.tools) or self.functions)
        ):
            raise uncallable_error(self.tools[0].type)
        match choice:
            case FunctionDefinition():
                return ToolChoice("required", (choice.name,), parallel=False)
            case ChatTool(is_served=False):
                raise uncallable_error(choice.type)
            case ChatTool():
                return ToolChoice("required", (choice.definition.name,), parallel=False)
            case AllowedToolsChoice():
                names = tuple(tool.name for tool in definitions_of(choice.allowed_tools.tools))
                return ToolChoice(choice.allowed_tools.mode, names, parallel)
        return ToolChoice(choice, None, parallel)
