"""These types declare a Messages response and the events of its stream."""

from typing import Annotated, Literal

from pydantic import NonNegativeInt, WithJsonSchema
from typing_extensions import TypedDict

from lucebox.server.dialects.errors import AnthropicError
from lucebox.server.dialects.usage import Timings, WithFinishDetails

StopReason = Literal[
    "end_turn", "tool_use", "max_tokens", "stop_sequence", "model_context_window_exceeded"
]


class MessageTokensCount(TypedDict):
    input_tokens: NonNegativeInt


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    # The value may be an `orjson.Fragment`, which passes the arguments on without parsing them.
    input: Annotated[object, WithJsonSchema({"type": "object"})]


OutputBlock = TextBlock | ThinkingBlock | ToolUseBlock


class InitialUsage(TypedDict):
    input_tokens: NonNegativeInt
    cache_creation_input_tokens: NonNegativeInt
    cache_read_input_tokens: NonNegativeInt
    output_tokens: NonNegativeInt


class MessageUsage(InitialUsage):
    timings: Timings


class MessageHeader(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str


class InitialMessage(MessageHeader):
    content: list[OutputBlock]
    stop_reason: None
    stop_sequence: None
    usage: InitialUsage


class MessageDelta(TypedDict):
    stop_reason: StopReason
    stop_sequence: str | None


class FinalMessage(MessageHeader, MessageDelta, WithFinishDetails):
    content: list[OutputBlock]
    usage: MessageUsage


class TextDelta(TypedDict):
    type: Literal["text_delta"]
    text: str


class ThinkingDelta(TypedDict):
    type: Literal["thinking_delta"]
    thinking: str


class SignatureDelta(TypedDict):
    type: Literal["signature_delta"]
    signature: str


class InputJsonDelta(TypedDict):
    type: Literal["input_json_delta"]
    partial_json: str


BlockDelta = TextDelta | ThinkingDelta | SignatureDelta | InputJsonDelta


class MessageStartEvent(TypedDict):
    type: Literal["message_start"]
    message: InitialMessage


class BlockStartEvent(TypedDict):
    type: Literal["content_block_start"]
    index: NonNegativeInt
    content_block: OutputBlock


class BlockDeltaEvent(TypedDict):
    type: Literal["content_block_delta"]
    index: NonNegativeInt
    delta: BlockDelta


class BlockStopEvent(TypedDict):
    type: Literal["content_block_stop"]
    index: NonNegativeInt


class MessageDeltaEvent(WithFinishDetails):
    type: Literal["message_delta"]
    delta: MessageDelta
    usage: MessageUsage


class MessageStopEvent(TypedDict):
    type: Literal["message_stop"]


class PingEvent(TypedDict):
    type: Literal["ping"]


MessageStreamEvent = (
    MessageStartEvent
    | BlockStartEvent
    | BlockDeltaEvent
    | BlockStopEvent
    | MessageDeltaEvent
    | MessageStopEvent
    | PingEvent
    | AnthropicError
)
