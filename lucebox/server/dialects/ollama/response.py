"""These types declare the replies of /api/chat and /api/generate, whole or as a stream's lines."""

from typing import Any, Literal, NotRequired

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from lucebox.server.dialects.logprobs import TokenLogprob

DoneReason = Literal["stop", "length", "load", "unload"]


class Durations(TypedDict, total=False):
    """All durations are in nanoseconds."""

    total_duration: NonNegativeInt
    load_duration: NonNegativeInt


class Ending(Durations, total=False):
    """Only the line that is done has these keys, and only after a generation the counts."""

    done_reason: DoneReason
    prompt_eval_count: NonNegativeInt
    prompt_eval_duration: NonNegativeInt
    eval_count: NonNegativeInt
    eval_duration: NonNegativeInt


class Line(Ending):
    model: str
    created_at: str
    done: bool
    logprobs: NotRequired[list[TokenLogprob]]


class CalledFunction(TypedDict):
    index: NonNegativeInt
    name: str
    arguments: dict[str, Any]


class Call(TypedDict):
    id: str
    function: CalledFunction


class ReplyMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[Call]]


class ChatLine(Line):
    message: ReplyMessage


class GenerateLine(Line):
    response: str
    thinking: NotRequired[str]
    context: NotRequired[list[NonNegativeInt]]
