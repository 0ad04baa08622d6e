"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import AliasChoices, Field
from starlette.responses import Response

from lucebox.chat.conversation import Conversation, Message, Schema, Tool, ToolCall, ToolChoice
from lucebox.chat.engine import ChatEngine
from lucebox.chat.events import CallEvent, Event, Finish, Reasoning, Text, TokenScore
from lucebox.chat.tools.values import read_arguments
from lucebox.engine import MAX_TOP
from lucebox.errors import RequestError
from lucebox.server.dialects.fields import Body, Dialogue, OutputFormat, Part, ToolName, text_of
from lucebox.server.dialects.openai import ChoiceFields, ChoicesWriter, extend_logprobs, token_text
from lucebox.server.dialects.writer import Json, finish_details, new_id
from lucebox.server.http.streaming import GenerationResponse


class CalledFunction(Body):
    name: str = ""
    arguments: str | dict[str, Any] = ""


class ChatCall(Body):
    id: str = ""
    function: CalledFunction

    def as_call(self) -> ToolCall:
        given = self.function.arguments
        arguments = read_arguments(given) if isinstance(given, str) else given
        return ToolCall(self.function.name, arguments, self.id)


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ChatCall] = []
    tool_call_id: str = ""

    def as_message(self) -> Message:
        role, content = self.role, text_of(self.content)
        if role == "assistant":
            return Message(
                role, content, self.reasoning, tuple(c.as_call() for c in self.tool_calls)
            )
        return Message(
            "system" if role == "developer" else role, content, call_id=self.tool_call_id
        )


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class ChatTool(Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool]


class AllowedChoice(Body):
    allowed_tools: AllowedTools


class ChatRequest(Dialogue, ChoiceFields):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[ChatTool] = []
    tool_choice: Literal["auto", "none", "required"] | ChatTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: OutputFormat = Field(default_factory=OutputFormat)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP)
    functions: list[Any] = []

    def conversation(self) -> Conversation:
        if self.functions:
            raise RequestError("functions is obsolete: send tools", "functions")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return Conversation(
            messages=tuple(message.as_message() for message in self.messages),
            tools=tuple(Tool(**dict(tool.function)) for tool in self.tools),
            tool_choice=self._tool_choice(),
            reply_schema=self.response_format.reply_schema(),
            thinking=self.thinking_wish(),
            template_variables=self.template_variables(),
            continues=True,
            decoding=self.decoding(logprobs=self.top_logprobs if self.logprobs else None),
        )

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, ChatTool):
            return ToolChoice("required", (choice.function.name,), parallel=False)
        if isinstance(choice, AllowedChoice):
            names = tuple(tool.function.name for tool in choice.allowed_tools.tools)
            return ToolChoice(choice.allowed_tools.mode, names, parallel)
        return ToolChoice(choice, None, parallel)


def respond(chat_engine: ChatEngine, body: ChatRequest) -> Response:
    generation = chat_engine.prepare(body.conversation(), body.n)
    writer = ChatWriter(
        chat_engine.name, generation.prompt_tokens, body.n, body.stream_options, body.n
    )
    return GenerationResponse(generation, writer, body.stream)


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def empty_choice(self) -> Json:
        return {"message": {"role": "assistant", "content": ""}}

    def start(self) -> Iterable[Json]:
        for index in range(len(self.choices)):
            yield self.chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def add(self, choice: Json, event: Event) -> Json:
        message = choice["message"]
        match event:
            case Reasoning(text):
                message["reasoning_content"] = message.get("reasoning_content", "") + text
                return {"delta": {"reasoning_content": text}}
            case Text(text, scores):
                message["content"] += text
                if not scores:
                    return {"delta": {"content": text}}
                entries: list[object] = [
                    _entry(s) | {"top_logprobs": list(map(_entry, s.alternatives))} for s in scores
                ]
                extend_logprobs(choice, {"content": entries})
                return {"delta": {"content": text}, "logprobs": {"content": entries}}
            case CallEvent(name, arguments):
                function = {"name": name, "arguments": arguments}
                call = {"id": new_id("call_"), "type": "function", "function": function}
                calls = message.setdefault("tool_calls", [])
                calls.append(call)
                return {"delta": {"tool_calls": [{"index": len(calls) - 1} | call]}}
            case Finish():
                if "tool_calls" in message:
                    message["content"] = message["content"] or None
                if reasoning := message.get("reasoning_content"):
                    message["reasoning"] = reasoning
                    message["reasoning_details"] = [{"type": "reasoning.text", "text": reasoning}]
                choice |= finish_details(event)
                return {"delta": {}} | finish_details(event)


def _entry(score: TokenScore) -> Json:
    return {"token": token_text(score.data), "logprob": score.logprob, "bytes": list(score.data)}
