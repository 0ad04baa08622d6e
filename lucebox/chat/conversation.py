"""These types describe what a client asks for, whichever API dialect it used."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lucebox.chat.attachments import Attachments
from lucebox.errors import RequestError
from lucebox.settings import Effort
from lucebox.timeshare import cooperate

MAX_TOOLS = 1024
MAX_MESSAGES = 16384  # Each tool call counts as one more.
MAX_CHARACTERS = 8_000_000

Schema = dict[str, Any]
ANY_OBJECT: Schema = {"type": "object"}
Notation = Literal["json", "regex", "choice", "grammar"]  # The last is GBNF or Lark.


def too_long_error() -> RequestError:
    return RequestError(f"the prompt has more than {MAX_CHARACTERS} characters", status=413)


def check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise too_long_error()


def check_message_count(count: int) -> None:
    if count > MAX_MESSAGES:
        raise RequestError(f"there are more than {MAX_MESSAGES} messages and calls", status=413)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""  # It has a mark in the place of each picture.
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # A tool message names the call that it answers.


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    streamed: bool = False  # Its arguments are sent while the model writes them.


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None  # If this is set, no other tools may be called.
    parallel: bool = True


@dataclass(frozen=True)
class Thinking:
    """These are a request's thinking options. None means that the request does not say."""

    enabled: bool | None = None
    effort: Effort | None = None
    budget: int | None = None
    reply_budget: int | None = None


@dataclass(frozen=True)
class ClientGrammar:
    """A reply's text must match this grammar."""

    field: str  # An error names this field of the request.
    notation: Notation
    text: str  # A schema, or a list of choices, is given as JSON.


@dataclass(frozen=True)
class Decoding:
    """These options say how to generate, for a conversation or for a plain prompt."""

    max_tokens: int | None = None  # With 0, the prompt is only computed and cached.
    sampling: Mapping[str, Any] = field(default_factory=dict)  # Keys are fields of Sampling.
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    grammar: ClientGrammar | None = None
    keep_ratio: float | None = None  # Compression keeps this share of the prompt, if it is set.
    session_id: str = ""  # Compression learns from turn to turn under this id.


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    reply_schema: Schema | None = None
    thinking: Thinking = field(default_factory=Thinking)
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False  # A final assistant message is the start of the reply.
    decoding: Decoding = field(default_factory=Decoding)
    attachments: Attachments = field(default_factory=dict)

    @property
    def has_reply_format(self) -> bool:
        return self.reply_schema is not None or self.decoding.grammar is not None

    @property
    def continues_reply(self) -> bool:
        """Whether the last message is the start of a reply that the model should go on with."""
        *earlier, last = self.messages
        return self.continues and bool(earlier) and last.role == "assistant" and not last.calls

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"tools: a request can have at most {MAX_TOOLS}", "tools")
        check_message_count(sum(1 + len(message.calls) for message in self.messages))
        check_length(sum(map(len, self.texts())))

    def texts(self) -> Iterator[str]:
        """Yields all of the client's text, with what is not a string as Python would print it."""
        for message in self.messages:
            cooperate()
            yield from (message.content, message.reasoning, message.call_id, str(message.calls))
        for part in (*self.tools, self.reply_schema, self.template_variables):
            cooperate()
            yield str(part)
