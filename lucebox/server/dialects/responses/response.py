"""These types declare a Responses object, its output items and the events of its stream."""

from typing import Any, Literal, NotRequired

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from lucebox.server.dialects.logprobs import TokenLogprob
from lucebox.server.dialects.usage import Timings, WithFinishDetails

ItemStatus = Literal["in_progress", "completed", "incomplete"]
AnyItem = dict[str, Any]  # An input item has the fields that its client gave it.


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[dict[str, Any]]  # OpenAI's SDK requires this, and nothing fills it.
    logprobs: list[TokenLogprob]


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


class CompactionItem(TypedDict):
    id: str
    type: Literal["compaction"]
    encrypted_content: str


class CallHeader(TypedDict):
    id: str
    call_id: str
    status: ItemStatus


class CallTarget(TypedDict):
    name: str
    namespace: NotRequired[str]


class FunctionCallItem(CallHeader, CallTarget):
    type: Literal["function_call"]
    arguments: str


class CustomToolCallItem(CallHeader, CallTarget):
    type: Literal["custom_tool_call"]
    input: str


class PatchOperation(TypedDict):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: NotRequired[str]


class ApplyPatchCallItem(CallHeader):
    type: Literal["apply_patch_call"]
    operation: PatchOperation


class ShellCommands(TypedDict):
    commands: list[str]
    timeout_ms: NotRequired[NonNegativeInt]
    max_output_length: NotRequired[NonNegativeInt]


class ShellCallItem(CallHeader):
    type: Literal["shell_call"]
    action: ShellCommands


class LocalShellCommand(TypedDict):
    type: Literal["exec"]
    command: list[str]
    env: dict[str, str]
    working_directory: NotRequired[str]
    timeout_ms: NotRequired[NonNegativeInt]
    user: NotRequired[str]


class LocalShellCallItem(CallHeader):
    type: Literal["local_shell_call"]
    action: LocalShellCommand


class ToolSearchCallItem(CallHeader):
    type: Literal["tool_search_call"]
    execution: Literal["client"]
    arguments: dict[str, Any]


SpecialCallItem = (
    CustomToolCallItem
    | ApplyPatchCallItem
    | ShellCallItem
    | LocalShellCallItem
    | ToolSearchCallItem
)
ItemWithStatus = MessageItem | ReasoningItem | FunctionCallItem | SpecialCallItem
OutputItem = ItemWithStatus | CompactionItem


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
    top_logprobs: NonNegativeInt
    truncation: Literal["auto", "disabled"]


class CompactedResponse(TypedDict):
    id: str
    object: Literal["response.compaction"]
    created_at: NonNegativeInt
    output: list[AnyItem]
    usage: ResponseUsage | None


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


class ItemList(TypedDict):
    object: Literal["list"]
    data: list[AnyItem]
    first_id: str | None
    last_id: str | None
    has_more: bool


class InputTokenCount(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: NonNegativeInt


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
    logprobs: list[TokenLogprob]


class OutputTextDoneEvent(PartPosition):
    type: Literal["response.output_text.done"]
    text: str
    logprobs: list[TokenLogprob]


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


class CommandPosition(TypedDict):
    sequence_number: NonNegativeInt
    output_index: NonNegativeInt
    command_index: NonNegativeInt


class CommandEvent(CommandPosition):
    type: Literal["response.shell_call_command.added", "response.shell_call_command.done"]
    command: str


class CommandDeltaEvent(CommandPosition):
    type: Literal["response.shell_call_command.delta"]
    delta: str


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
    | CommandEvent
    | CommandDeltaEvent
)
