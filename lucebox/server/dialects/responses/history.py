"""Reads input items by their type, and turns a list of them into messages and tools."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, Any, Union

import orjson
from pydantic import PlainValidator

from lucebox.chat.attachments import MARK
from lucebox.chat.conversation import Message
from lucebox.server.dialects.replies import merge_reply
from lucebox.server.dialects.responses import hosted_items, items, tool_items
from lucebox.server.dialects.responses.items import Item
from lucebox.server.dialects.responses.tools import ResponsesTool
from lucebox.timeshare import cooperate

UNREAD_IMAGE = "data:image/png;base64,"

ITEM_TYPES: dict[str, type[Item]] = {
    "item_reference": items.ItemReference,
    "message": items.MessageItem,
    "agent_message": items.AgentMessage,
    "current_time_reminder": items.TimeReminder,
    "reasoning": items.ReasoningItem,
    "compaction": items.CompactionItem,
    "compaction_summary": items.CompactionItem,
    "context_compaction": items.CompactionItem,
    "function_call": tool_items.FunctionCall,
    "function_call_output": tool_items.CallOutput,
    "custom_tool_call": tool_items.CustomToolCall,
    "custom_tool_call_output": tool_items.CallOutput,
    "apply_patch_call": tool_items.ApplyPatchCall,
    "apply_patch_call_output": tool_items.ApplyPatchOutput,
    "shell_call": tool_items.ShellCall,
    "shell_call_output": tool_items.ShellOutput,
    "local_shell_call": tool_items.ShellCall,
    "local_shell_call_output": tool_items.CallOutput,
    "tool_search_call": tool_items.ToolSearchCall,
    "tool_search_output": tool_items.ToolSearchOutput,
    "additional_tools": tool_items.AdditionalTools,
    "mcp_call": hosted_items.McpCall,
    "web_search_call": hosted_items.AnsweredCall,
    "file_search_call": hosted_items.AnsweredCall,
    "code_interpreter_call": hosted_items.AnsweredCall,
    "image_generation_call": hosted_items.AnsweredCall,
    "computer_call": hosted_items.HostedCall,
    "computer_call_output": hosted_items.HostedResult,
    "clock_call": hosted_items.HostedCall,
    "clock_call_output": hosted_items.HostedResult,
    "program": hosted_items.HostedCall,
    "program_output": hosted_items.HostedResult,
}


def read_item(fields: Any) -> Item:
    cooperate()
    return _class_of(fields).model_validate(fields)


def without_images(item: Item) -> Item:
    """Returns a stored item as a model without vision would have read it from the client."""
    cooperate()
    text, count = MARK.subn(UNREAD_IMAGE, orjson.dumps(item.as_json()).decode())
    return read_item(orjson.loads(text)) if count else item


def _class_of(fields: Any) -> type[Item]:
    if not isinstance(fields, dict):
        return items.UnknownItem  # Its validation names the fault.
    if fields.get("type") is None:
        is_reference = fields.get("id") is not None and fields.get("role") is None
        return items.ItemReference if is_reference else items.MessageItem
    return ITEM_TYPES.get(str(fields["type"]), items.UnknownItem)


# A tagged union of pydantic's has no place for unknown tags, and puts the tag in an error's path.
ANY_ITEM: Any = Union[*ITEM_TYPES.values(), items.UnknownItem]
InputItem = Annotated[Item, PlainValidator(read_item, json_schema_input_type=ANY_ITEM)]


def messages_of(history: Sequence[Item]) -> list[Message]:
    """Returns one message for all the items of an assistant's turn."""
    pieces = [message for item in _without_abandoned_calls(history) for message in item.messages()]
    messages: list[Message] = []
    for role, group in groupby(pieces, lambda message: message.role):
        cooperate()
        if role == "assistant":
            messages.append(merge_reply(list(group)))
        else:
            messages.extend(group)
    return messages


def added_tools(history: Iterable[Item]) -> list[ResponsesTool]:
    additions = [item for item in history if isinstance(item, tool_items.AdditionalTools)]
    return [tool for addition in additions for tool in addition.tools]


def _without_abandoned_calls(history: Sequence[Item]) -> Iterable[Item]:
    """Leaves out a call that was never finished, unless the client has answered it even so."""
    answered = {item.call_id for item in history if isinstance(item, tool_items.ResultItem)}
    for item in history:
        cooperate()
        is_unanswered = isinstance(item, tool_items.FunctionCall) and item.call_id not in answered
        if not (is_unanswered and item.status == "incomplete"):
            yield item
