"""These types declare a chat completion and the chunks of its stream."""

from typing import Literal, NotRequired

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from lucebox.server.dialects.choices import ChoiceFinishReason, CompletionHeader, CompletionUsage
from lucebox.server.dialects.logprobs import TokenLogprob
from lucebox.server.dialects.usage import WithFinishDetails

ChatFinishReason = Literal[ChoiceFinishReason, "function_call"]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class FunctionCall(TypedDict):
    name: str
    arguments: str


class FunctionToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class CustomCall(TypedDict):
    name: str
    input: str


class CustomToolCall(TypedDict):
    id: str
    type: Literal["custom"]
    custom: CustomCall


class ReasoningDetail(TypedDict):
    type: Literal["reasoning.text"]
    text: str


class AssistantMessage(TypedDict):
    """The reasoning is given under three keys, because clients differ in which they read."""

    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[FunctionToolCall | CustomToolCall]]
    function_call: NotRequired[FunctionCall]
    reasoning: NotRequired[str]
    reasoning_details: NotRequired[list[ReasoningDetail]]


class ChatChoice(WithFinishDetails):
    index: NonNegativeInt
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason


class ChatCompletion(CompletionHeader):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage


class FunctionCallStart(FunctionToolCall):
    index: NonNegativeInt


class MoreArguments(TypedDict):
    arguments: str


class FunctionCallContinuation(TypedDict):
    index: NonNegativeInt
    function: MoreArguments


class IndexedCustomCall(CustomToolCall):
    index: NonNegativeInt


class ChatDelta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning_content: str
    tool_calls: list[FunctionCallStart | FunctionCallContinuation | IndexedCustomCall]
    function_call: FunctionCall


class ChatChunkChoice(WithFinishDetails):
    index: NonNegativeInt
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason | None
    delta: ChatDelta


class ChatCompletionChunk(CompletionHeader):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class ChatUsageChunk(ChatCompletionChunk):
    usage: CompletionUsage
