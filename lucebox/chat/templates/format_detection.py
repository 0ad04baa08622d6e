"""Chooses a model's call format by reading back a call that its own chat template has written."""

import json
import os
import re
from collections.abc import Container
from typing import NamedTuple

from lucebox.chat.detokenizer import Detokenizer
from lucebox.chat.framing import Framing
from lucebox.chat.templates.template import ChatTemplate, message_dict
from lucebox.chat.templates.template_caps import (
    CALL,
    REPLY,
    RESULT,
    TOOL_DESCRIPTION,
    TRIAL_CALL,
    TRIAL_TOOL,
    USER,
    Trial,
)
from lucebox.chat.tools import CALL_FORMATS, DEFAULT_CALL_FORMAT
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.chat.tools.scanner import CallScanner, calls_in

# A template that writes no calls can still ask for a format in its tool prompt. The order matters,
# since `laguna` and `xml` have the markers of `json`.
SIGNS = {
    "gemma": r"<\|tool_call>",
    "granite": r"<\|tool_call\|>",
    "mistral": r"\[ARGS\]",
    "mistral-list": r"\[TOOL_CALLS\]",
    "lfm": r"<\|tool_(call|list)_start\|>",
    "laguna": r"<arg_key>",
    "xml": r"<parameter=",
    "json": r"<tool_call>",
    "llama": r'<\|python_tag\|>|"name": [^"]+, "parameters":',
}
EMPTY_THOUGHT = re.compile(r"\s*(<think>)?\s*</think>")
HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")


class FormatChoice(NamedTuple):
    name: str
    readable_by: tuple[str, ...]  # These formats read the model's calls, the best one first.

    @property
    def is_readable(self) -> bool:
        return self.name in self.readable_by

    def warning(self) -> str:
        """Returns what to tell the user when the calls are not readable."""
        effect = "so the model's tool calls may reach clients as plain text"
        if self.readable_by:
            return (
                f"--tool-format {self.name} does not read the calls of this chat template, "
                f"{effect}: leave the setting out, or use {self.readable_by[0]}"
            )
        return (
            f"no call format matches this chat template, {effect}. Chat without tools works. "
            "For tools, use another model, or a --chat-template-file that asks for "
            f"{self.name} calls"
        )


def choose_call_format(
    template: ChatTemplate, added_tokens: Container[str], framing: Framing, requested: str
) -> FormatChoice:
    """`requested` is the name of a format, or "auto"."""
    trial = Trial(template, with_tools=True)
    tool_prompt = trial.render(USER)
    written = _unframed(_written_call(trial), framing)
    if written:
        readable_by = _formats_that_read(written)
    elif TOOL_DESCRIPTION in tool_prompt:
        readable_by = _formats_named_in(tool_prompt)[:1] or _formats_with_own_tokens(added_tokens)
    else:  # The template knows no tools, so lucebox itself tells the model the format.
        readable_by = [DEFAULT_CALL_FORMAT, *sorted(CALL_FORMATS.keys() - {DEFAULT_CALL_FORMAT})]

    # A format that is only similar may still read some of the calls.
    best, *_ = [*readable_by, *_formats_named_in(written), DEFAULT_CALL_FORMAT]
    return FormatChoice(best if requested == "auto" else requested, tuple(readable_by))


def _written_call(trial: Trial) -> str:
    """Returns the prompt from where a reply with `TRIAL_CALL` starts to its result, or nothing."""
    before_reply = trial.render(USER, REPLY).partition(REPLY.content)[0]
    usual = message_dict(CALL)
    # Some templates write a call only as OpenAI's API has it: no content, and JSON text.
    as_in_api = message_dict(CALL)
    as_in_api["content"] = None
    as_in_api["tool_calls"][0]["function"]["arguments"] = json.dumps(TRIAL_CALL.arguments)
    for call in (usual, as_in_api):
        prompt = trial.render_dicts(message_dict(USER), call, message_dict(RESULT))
        if TRIAL_CALL.arguments["port"] in prompt:
            shared = os.path.commonprefix([before_reply, prompt])  # noqa: RUF071
            reply = prompt.removeprefix(HALF_A_TAG.sub("", shared)).partition(RESULT.content)[0]
            return EMPTY_THOUGHT.sub("", reply).lstrip()
    return ""


def _unframed(reply: str, framing: Framing) -> str:
    text = framing.unframed(Detokenizer(()), is_thinking=False, reads_calls=True, constrained=False)
    return text.feed(reply.encode()) + text.flush()


def _formats_that_read(reply: str) -> list[str]:
    """Formats may read each other's calls, so one that would write the same text comes first."""

    def differences(name: str) -> tuple[bool, bool]:
        written = CALL_FORMATS[name].write(TRIAL_CALL)
        return not _bare(reply).startswith(_bare(written)), not reply.startswith(written)

    readers = [name for name, call_format in CALL_FORMATS.items() if _reads(call_format, reply)]
    return sorted(readers, key=differences)


def _reads(call_format: ToolCallFormat, reply: str) -> bool:
    """Returns whether a reply starts with the call, in the format's own markers and no others.

    The scanner alone cannot tell, since it repairs a call whose markers are missing.
    """
    body, closer, _ = reply.partition(call_format.closer) if call_format.closer else (reply, "", "")
    has_markers = call_format.write(TRIAL_CALL).startswith(call_format.opener)
    if has_markers and not (body.startswith(call_format.opener) and closer == call_format.closer):
        return False
    tools = {TRIAL_TOOL.name: TRIAL_TOOL}
    if not body.startswith((call_format.opener, *call_format.body_starts(tools))):
        return False
    text = body + closer if closer else body[: body.rfind("}") + 1]
    scanner = CallScanner(call_format, tools)
    pieces = scanner.feed(text) + scanner.flush(cut_short=False)
    prose = "".join(piece for piece in pieces if isinstance(piece, str))
    calls = [(call.name, call.arguments) for call in calls_in(pieces)]
    return calls == [(TRIAL_CALL.name, TRIAL_CALL.arguments)] and not prose.strip()


def _bare(text: str) -> str:
    return re.sub(r"""[\s'"]""", "", text)


def _formats_named_in(text: str) -> list[str]:
    return [name for name, sign in SIGNS.items() if re.search(sign, text)]


def _formats_with_own_tokens(added_tokens: Container[str]) -> list[str]:
    """Returns the formats whose markers are tokens, and are not those of another format too."""
    openers = [call_format.opener for call_format in CALL_FORMATS.values()]
    return [
        name
        for name, call_format in CALL_FORMATS.items()
        if openers.count(call_format.opener) == 1
        and all(marker in added_tokens for marker in (call_format.opener, *call_format.closers))
    ]
