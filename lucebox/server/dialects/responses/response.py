"""These types declare a Responses object, its output items and the events of its stream."""

from typing import Any, Literal, NotRequired

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from lucebox.server.dialects.usage import Timings, WithFinishDetails

ItemStatus = Literal["in_progress", "completed", "incomplete"]
AlwaysEmpty = list[dict[str, Any]]  # OpenAI's SDK requires these lists, and nothing fills them.


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: AlwaysEmpty
    logprobs: AlwaysEmpty


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class SummaryText(TypedDict):
    type: Literal["summary_text"]
    text: str


class MessageItem(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]
    status: ItemStatus


class ReasoningItem(TypedDict):
    id: str
    type: Literal["reasoning"]
    summary: list[SummaryText]
    content: list[ReasoningText]
    status: ItemStatus


class CallTarget(TypedDict):
    call_id: str
    name: str
    namespace: NotRequired[str]


class FunctionCallItem(CallTarget):
    id: str
    type: Literal["function_call"]
    arguments: str
    status: ItemStatus


class CustomToolCallItem(CallTarget):
    id: str
    type: Literal["custom_tool_call"]
    input: str
    status: ItemStatus


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomToolCallItem


class InputTokensDetails(TypedDict):
    cached_tokens: NonNegativeInt
    cache_write_tokens: NonNegativeInt


class OutputTokensDetails(TypedDict):
    reasoning_tokens: NonNegativeInt


class ResponseUsage(TypedDict):
    input_tokens: NonNegativeInt
    input_tokens_details: InputTokensDetails
    output_tokens: NonNegativeInt
    output_tokens_details: OutputTokensDetails
    total_tokens: NonNegativeInt
    timings: Timings


class ResponseError(TypedDict):
    code: str
    message: str


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class ResponseObject(WithFinishDetails):
    id: str
    object: Literal["response"]
    created_at: NonNegativeInt
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[OutputItem]
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    usage: ResponseUsage | None
    instructions: str | None
    max_output_tokens: NonNegativeInt | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    previous_response_id: str | None
    store: bool
    temperature: float
    top_p: float
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]


StatusEventType = Literal[
    "response.created",
    "response.in_progress",
    "response.completed",
    "response.incomplete",
    "response.failed",
]
ItemEventType = Literal["response.output_item.added", "response.output_item.done"]
PartEventType = Literal["response.content_part.added", "response.content_part.done"]


class StatusEvent(TypedDict):
    type: StatusEventType
    sequence_number: NonNegativeInt
    response: ResponseObject


class ItemEvent(TypedDict):
    type: ItemEventType
    sequence_number: NonNegativeInt
    output_index: NonNegativeInt
    item: OutputItem


class ItemPosition(TypedDict):
    """These keys place an event in the stream, and name the item that it belongs to."""

    sequence_number: NonNegativeInt
    item_id: str
    output_index: NonNegativeInt


class PartPosition(ItemPosition):
    content_index: NonNegativeInt


class PartEvent(PartPosition):
    type: PartEventType
    part: OutputText | ReasoningText


class OutputTextDeltaEvent(PartPosition):
    type: Literal["response.output_text.delta"]
    delta: str
    logprobs: AlwaysEmpty


class OutputTextDoneEvent(PartPosition):
    type: Literal["response.output_text.done"]
    text: str
    logprobs: AlwaysEmpty


class ReasoningTextDeltaEvent(PartPosition):
    type: Literal["response.reasoning_text.delta"]
    delta: str


class ReasoningTextDoneEvent(PartPosition):
    type: Literal["response.reasoning_text.done"]
    text: str


class CallDeltaEvent(ItemPosition):
    type: Literal["response.function_call_arguments.delta", "response.custom_tool_call_input.delta"]
    delta: str


class FunctionCallDoneEvent(ItemPosition):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class CustomToolCallDoneEvent(ItemPosition):
    type: Literal["response.custom_tool_call_input.done"]
    name: str
    input: str


ResponseStreamEvent = (
    StatusEvent
    | ItemEvent
    | PartEvent
    | OutputTextDeltaEvent
    | OutputTextDoneEvent
    | ReasoningTextDeltaEvent
    | ReasoningTextDoneEvent
    | CallDeltaEvent
    | FunctionCallDoneEvent
    | CustomToolCallDoneEvent
)
