"""Compacts a history: the model summarises it, and a `compaction` item carries the summary."""

from collections.abc import Sequence
from dataclasses import replace

from lucebox.chat.conversation import Conversation, Message, ToolChoice
from lucebox.chat.events import Event, Finish, Text
from lucebox.errors import RequestError
from lucebox.server.dialects.ids import new_id
from lucebox.server.dialects.responses import response as api
from lucebox.server.dialects.responses.history import added_tools
from lucebox.server.dialects.responses.items import SUMMARY_PREFIX, Item, MessageItem
from lucebox.server.dialects.responses.store import StoredItem
from lucebox.server.dialects.responses.tool_items import AdditionalTools
from lucebox.server.dialects.responses.writer import Frames, OnFinish, ResponsesWriter

SUMMARY_REQUEST = (
    "Stop here and summarise this conversation. Your summary will replace it, so include all that "
    "is needed to go on: what the user wants, the decisions and constraints, what has been done "
    "and found, exact names, paths and values, and what remains to do. Write only the summary."
)
CUT_OFF_NOTE = "\n[The summary was cut off here.]"


def summary_conversation(conversation: Conversation) -> Conversation:
    """The tools stay in the prompt, so that its start is found in the prefix cache."""
    return replace(
        conversation,
        messages=(*conversation.messages, Message("user", SUMMARY_REQUEST)),
        tool_choice=ToolChoice("none"),
        reply_schema=None,
    )


def retained_items(history: Sequence[Item]) -> list[Item]:
    """Returns what must outlast a summary word for word: rules, tools and the last request."""
    messages = [item for item in history if isinstance(item, MessageItem)]
    retained: list[Item] = [item for item in messages if item.role in ("system", "developer")]
    if tools := added_tools(history):
        fields = {"type": "additional_tools", "role": "developer", "tools": tools}
        retained.append(AdditionalTools.model_validate(fields))
    requests = [item for item in messages if item.role == "user"]
    return retained + requests[-1:]


class CompactionWriter(ResponsesWriter):
    """This writer's only output item is the summary."""

    def __init__(self, response: api.ResponseObject, on_finish: OnFinish | None) -> None:
        super().__init__(response, on_finish, tools={}, shows_reasoning=False)
        self._summary = ""

    def write(self, choice: int, event: Event) -> Frames:
        match event:
            case Text(text):
                self._summary += text
            case Finish():
                yield from self._write_summary(event)

    def _write_summary(self, finish: Finish) -> Frames:
        summary = self._summary.strip()
        if not summary:
            message = "the model wrote no summary, so the history cannot be compacted"
            raise RequestError(message, code="compaction_failed")
        if finish.reason in ("length", "context"):
            summary += CUT_OFF_NOTE
        item = api.CompactionItem(
            id=new_id("cmp_"), type="compaction", encrypted_content=SUMMARY_PREFIX + summary
        )
        yield self._add_item(item)
        yield self._item_event("response.output_item.done")
        yield from self._write_finish(replace(finish, reason="stop"))


class CompactRouteWriter(CompactionWriter):
    """/v1/responses/compact answers with all the items that the client should go on from."""

    def __init__(
        self,
        response: api.ResponseObject,
        on_finish: OnFinish | None,
        retained: Sequence[StoredItem],
    ) -> None:
        super().__init__(response, on_finish)
        self._retained = [item.for_client(with_images=True) for item in retained]

    def final_response(self) -> api.CompactedResponse:
        return {
            "id": self._response["id"],
            "object": "response.compaction",
            "created_at": self._response["created_at"],
            "output": [*self._retained, *map(dict, self._items)],
            "usage": self._response["usage"],
        }
