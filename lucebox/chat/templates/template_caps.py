"""Finds what a chat template can express by rendering trial conversations, never by its name."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from lucebox.chat.conversation import Message, Tool, ToolCall
from lucebox.chat.templates.image_parts import IMAGE_PART
from lucebox.chat.templates.template import ChatTemplate, message_dict, text_part, tool_dict
from lucebox.errors import RequestError

CALL_ID_LENGTH = 9  # Mistral's templates take only ids of this many letters and digits.

TRIAL_PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "description": "A name"},
        "days": {"type": "integer", "description": "A number"},
    },
    "required": ["port"],
}
TOOL_DESCRIPTION = "PROBE_TOOL"
TRIAL_TOOL = Tool("tide", TOOL_DESCRIPTION, TRIAL_PARAMETERS)
TRIAL_CALL = ToolCall("tide", {"port": "PROBE_CALL", "days": 2}, "1" * CALL_ID_LENGTH)
SECOND_CALL = ToolCall("tide", {"port": "PROBE_OTHER"}, "2" * CALL_ID_LENGTH)

SYSTEM = Message("system", "PROBE_SYSTEM")
USER = Message("user", "PROBE_USER")
REPLY = Message("assistant", "PROBE_REPLY")
CALL = Message("assistant", calls=(TRIAL_CALL,))
TWO_CALLS = Message("assistant", calls=(TRIAL_CALL, SECOND_CALL))
RESULT = Message("tool", "PROBE_RESULT", call_id=TRIAL_CALL.id)
SECOND_RESULT = Message("tool", "PROBE_OUTCOME", call_id=SECOND_CALL.id)
LATE_USER = Message("user", "PROBE_QUESTION")
LATE_REPLY = Message("assistant", "PROBE_ANSWER")
LATE_SYSTEM = Message("system", "PROBE_REMINDER")
THOUGHT = "PROBE_THOUGHT"

TextPlacement = Literal["before", "after", "lost"]


@dataclass(frozen=True)
class TemplateCaps:
    """These are the parts of a conversation that a template renders, and neither refuses nor drops.

    The defaults describe the plainest template, in which the user and the assistant take turns.
    """

    system: bool = False
    late_system: bool = False  # A system message may follow other messages, and stays there.
    no_user: bool = False  # A conversation may lack a user message.
    reply_first: bool = False  # A reply may come before the first user message.
    empty_reply: bool = False
    spaced_reply: bool = False  # The prompt stops short of a space that precedes each reply.
    repeated_roles: bool = False  # The user and the assistant need not take turns.
    reasoning_as_part: bool = False  # It shows reasoning only as a part of a reply's content.
    tools: bool = False
    calls: bool = False
    parallel_calls: bool = False
    any_call_id: bool = False
    shows_call_ids: bool = False
    results: bool = False
    unmatched_results: bool = False  # A result may have an id that none of the calls has.
    text_with_calls: TextPlacement = "lost"  # This is where a reply's text goes, beside its calls.
    # These roles show a picture that is a part of their content. Without any, it goes in as text.
    image_roles: frozenset[str] = frozenset()


class Trial:
    """Renders trial conversations through one template, with `TRIAL_TOOL` or without tools."""

    def __init__(
        self, template: ChatTemplate, *, with_tools: bool, variables: dict[str, Any] | None = None
    ) -> None:
        self._variables = variables or {}
        self._template = template
        self._tools = [tool_dict(TRIAL_TOOL)] if with_tools else []

    def render(self, *messages: Message) -> str:
        return self.render_dicts(*map(message_dict, messages))

    def render_dicts(self, *messages: dict[str, Any]) -> str:
        """Returns the prompt, which is empty if the template refuses."""
        try:
            return self._template.render(list(messages), self._tools, self._variables)
        except RequestError:
            return ""

    def keeps(self, *messages: Message) -> bool:
        """Returns whether the prompt has the text and the calls of all messages."""
        texts = [message.content for message in messages]
        texts += [call.arguments["port"] for message in messages for call in message.calls]
        prompt = self.render(*messages)
        return all(text in prompt for text in texts)

    def has_in_order(self, first: str, second: str, *messages: Message) -> bool:
        prompt = self.render(*messages)
        return 0 <= prompt.find(first) < prompt.find(second)


def probe_caps(trial: Trial, image_marker: str = "") -> TemplateCaps:
    """`image_marker` is what the template should write for a picture, if the model has vision."""
    calls = TRIAL_CALL.arguments["port"] in trial.render(USER, CALL, RESULT)
    # A template that ignores calls gets them as text, and so do its trials.
    results = trial.keeps(USER, CALL if calls else REPLY, RESULT)
    tool_turn = [CALL, RESULT] if calls and results else []
    both_results = [RESULT, SECOND_RESULT] if results else []
    # Some templates show the system message only while a user message is the last.
    opening = [SYSTEM] if trial.keeps(SYSTEM, USER, *tool_turn, REPLY) else []
    reply_first = trial.keeps(*opening, *tool_turn, REPLY, USER)
    system_only = not opening or trial.keeps(SYSTEM)
    replies_only = trial.keeps(*opening, *tool_turn, REPLY)
    with_reminder = [*opening, USER, REPLY, LATE_SYSTEM, LATE_USER]
    return TemplateCaps(
        system=bool(opening),
        late_system=(
            trial.keeps(*with_reminder)
            and trial.has_in_order(REPLY.content, LATE_SYSTEM.content, *with_reminder)
        ),
        no_user=system_only and (replies_only or not reply_first),
        reply_first=reply_first,
        empty_reply=trial.keeps(USER, Message("assistant"), LATE_USER),
        spaced_reply=trial.render(USER, REPLY).startswith(f"{trial.render(USER)} {REPLY.content}"),
        repeated_roles=(
            trial.keeps(USER, LATE_USER)
            and trial.keeps(USER, REPLY, LATE_REPLY)
            and trial.keeps(USER, *tool_turn, LATE_USER)
        ),
        reasoning_as_part=_takes_reasoning_as_part(trial),
        tools=TOOL_DESCRIPTION in trial.render(USER),
        calls=calls,
        parallel_calls=trial.keeps(USER, TWO_CALLS, *both_results),
        any_call_id=not calls or _takes_id(trial, "call_1"),
        shows_call_ids=TRIAL_CALL.id in trial.render(USER, CALL),
        results=results,
        unmatched_results=not tool_turn or trial.keeps(USER, CALL, SECOND_RESULT),
        text_with_calls=_text_placement(trial),
        image_roles=_image_roles(trial, image_marker, CALL if calls else REPLY),
    )


def _image_roles(trial: Trial, marker: str, before_result: Message) -> frozenset[str]:
    def shows_image(holder: Message, *messages: Message) -> bool:
        parts = {"content": [text_part(holder.content), IMAGE_PART]}
        dicts = (message_dict(each) | (parts if each is holder else {}) for each in messages)
        prompt = trial.render_dicts(*dicts)
        return prompt.count(marker) == 1 and holder.content in prompt

    if not marker or not shows_image(USER, USER):
        return frozenset()
    shown = {
        "user": True,
        "system": shows_image(SYSTEM, SYSTEM, USER),
        "assistant": shows_image(REPLY, USER, REPLY, LATE_USER),
        "tool": shows_image(RESULT, USER, before_result, RESULT),
    }
    return frozenset(role for role, is_shown in shown.items() if is_shown)


def _takes_id(trial: Trial, call_id: str) -> bool:
    call = replace(CALL, calls=(replace(TRIAL_CALL, id=call_id),))
    return bool(trial.render(USER, call, replace(RESULT, call_id=call_id)))


def _takes_reasoning_as_part(trial: Trial) -> bool:
    reply = replace(REPLY, reasoning=THOUGHT)
    with_parts = trial.render_dicts(message_dict(USER), message_dict(reply, reasoning_as_part=True))
    # A template that knows no parts may print them, with quotes around the text.
    is_printed = any(quote + THOUGHT in with_parts for quote in "'\"")
    return THOUGHT in with_parts and not is_printed and THOUGHT not in trial.render(USER, reply)


def _text_placement(trial: Trial) -> TextPlacement:
    text = REPLY.content
    both = replace(CALL, content=text, reasoning=THOUGHT)
    # Some templates drop the text only once the conversation has moved on.
    for later in ([], [LATE_REPLY, LATE_USER]):
        if text not in trial.render(USER, both, RESULT, *later):
            return "lost"
    is_before = trial.has_in_order(text, TRIAL_CALL.arguments["port"], USER, both, RESULT)
    return "before" if is_before else "after"
