"""Reads the messages of a Messages request: what the model is to see, and the tools they change."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

from pydantic import model_validator

from lucebox.chat.conversation import Message
from lucebox.server.dialects.content import content_warnings, text_of
from lucebox.server.dialects.fields import RequestModel
from lucebox.server.dialects.leniency import OrForeign
from lucebox.server.dialects.messages.blocks import ContentBlock
from lucebox.server.dialects.messages.tools import MessagesTool
from lucebox.server.dialects.replies import merge_reply
from lucebox.timeshare import cooperate

SUMMARY_HEADING = "This summary replaces the earlier part of the conversation:"


class InputMessage(RequestModel):
    role: Literal["system", "user", "assistant"]
    content: str | list[ContentBlock]
    clear_at: OrForeign[str] = "never"
    output_config: OrForeign[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_output_config(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("output_config"):
            return {"content": ""} | data
        return data

    @property
    def blocks(self) -> list[ContentBlock]:
        return [] if isinstance(self.content, str) else self.content

    def warnings(self) -> Iterator[str]:
        yield from content_warnings(self.content)
        if self.output_config:
            yield "a message's own output_config is not supported, and is ignored"

    def as_messages(self) -> Iterator[Message]:
        if self.output_config and not self.content:
            return
        if self.role == "assistant" and self.blocks:
            yield from _replies_and_results(self.blocks)
            return
        # Each tool result becomes a message of its own, ahead of the text that came with it.
        results = [block.as_result() for block in self.blocks if block.is_result]
        yield from results
        text = text_of(self.content)
        if text or not results:
            yield Message(self.role, text)


def _replies_and_results(blocks: list[ContentBlock]) -> Iterator[Message]:
    """A turn in which Anthropic ran tools holds their results, between the model's own words."""
    for is_result, group in groupby(blocks, lambda block: block.is_result):
        if is_result:
            yield from (block.as_result() for block in group)
        else:
            yield merge_reply([block.as_reply() for block in group])


class History:
    """This is what follows the last compaction, whose summary stands for all that came before."""

    def __init__(self, messages: list[InputMessage]) -> None:
        self._compaction: ContentBlock | None = None
        self._messages: list[InputMessage] = []
        for message in messages:
            cooperate()
            self._add(message)

    def messages(self) -> Iterator[Message]:
        if self._compaction:
            yield Message("user", f"{SUMMARY_HEADING}\n{self._compaction.inner_text()}")
        roles = [message.role for message in self._messages]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        for index, message in enumerate(self._messages):
            cooperate()
            if message.clear_at != "next_user_message" or index >= last_user:
                yield from message.as_messages()

    def tools(self, declared: list[MessagesTool]) -> list[MessagesTool]:
        """Returns the tools on offer after the conversation's additions and removals."""
        blocks = list(self._compaction.tool_changes) if self._compaction else []
        blocks += [block for message in self._messages for block in message.blocks]
        defined: dict[str, MessagesTool] = {}
        removed: set[str] = set()
        for block in blocks:
            if block.tool and block.type == "tool_removal":
                removed.add(block.tool.tool_name)
            elif block.tool and block.type == "tool_addition":
                removed.discard(block.tool.tool_name)
                if block.tool.definition:
                    defined[block.tool.tool_name] = block.tool.definition
        tools = [tool for tool in declared if tool.name not in defined] + list(defined.values())
        return [tool for tool in tools if tool.name not in removed]

    def warnings(self) -> Iterator[str]:
        for message in self._messages:
            cooperate()
            yield from message.warnings()

    def _add(self, message: InputMessage) -> None:
        start = 0
        for index, block in enumerate(message.blocks):
            # A compaction that failed has no content, and changes nothing.
            if block.type == "compaction" and block.content:
                self._compaction = block
                self._messages.clear()
                start = index + 1
        if not message.blocks:
            self._messages.append(message)
        elif rest := [block for block in message.blocks[start:] if block.type != "compaction"]:
            self._messages.append(message.model_copy(update={"content": rest}))
