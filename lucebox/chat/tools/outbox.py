"""Decides which of a reply's calls reach the client, and when."""

from collections.abc import Iterator

from lucebox.chat.conversation import ToolCall
from lucebox.chat.events import CallAbandoned, CallDelta, CallEvent, Event
from lucebox.chat.tools.partial_call import PartialCall, Tools
from lucebox.chat.tools.values import to_json


class CallOutbox:
    """Calls wait for the end of the reply. If any tool is streamed, they go out as they come."""

    def __init__(self, tools: Tools, *, collapse_bursts: bool = False) -> None:
        self.calls: list[ToolCall] = []
        self.dropped_call = False  # The model wrote more calls than the client gets.
        self.abandoned_call = False
        self._tools = tools
        self._collapse_bursts = collapse_bursts
        # Where a later call may replace it, no byte of a call is certain.
        self._is_streaming = not collapse_bursts and any(tool.streamed for tool in tools.values())
        self._seen: set[tuple[str, str]] = set()
        self._open: CallDelta | None = None  # This is all that was sent of the present call.

    @property
    def has_open_call(self) -> bool:
        return self._open is not None

    def progress(self, call: PartialCall) -> Iterator[Event]:
        tool = self._tools.get(call.name)
        if not self._is_streaming or not tool or not tool.streamed or not call.has_arguments:
            return
        certain = call.certain_json()
        sent = self._open.arguments if self._open else ""
        if len(certain) <= len(sent) or not certain.startswith(sent):
            return
        if not self._open and any(map(call.may_become, self.calls)):
            return  # A duplicate will be dropped.
        self._open = CallDelta(call.name, certain)
        yield CallDelta(call.name, certain.removeprefix(sent))

    def add(self, call: ToolCall) -> Iterator[Event]:
        event = _event(call)
        if self._open and not event.arguments.startswith(self._open.arguments):
            yield from self.abandon()
        identity = (call.name, to_json(sorted(call.arguments.items())))
        if identity in self._seen and not self._open:
            self.dropped_call = True
            return
        self._seen.add(identity)
        if self._collapse_bursts and self.calls and self.calls[-1].name == call.name:
            self.calls.pop()
            self.dropped_call = True
        self.calls.append(call)
        if self._is_streaming:
            self._open = None
            yield event

    def abandon(self) -> Iterator[Event]:
        """Ends the call that is being streamed, if there is one, with its JSON unfinished."""
        if self._open:
            self._open = None
            self.abandoned_call = True
            yield CallAbandoned()

    def flush(self) -> list[Event]:
        return [] if self._is_streaming else [_event(call) for call in self.calls]


def _event(call: ToolCall) -> CallEvent:
    return CallEvent(call.name, to_json(call.arguments))
