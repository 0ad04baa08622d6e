"""A chat in the terminal. Replies go to stdout, and all else to stderr."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from lucebox.bench.connection import Connection, Json, ServerError
from lucebox.console import console
from lucebox.errors import LuceboxError

# These are removed, so that a model cannot send escape sequences to the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
HELP = "/clear starts afresh, Ctrl-C stops a reply, and Ctrl-D leaves."


class _ReplyPiece(NamedTuple):
    reasoning: str | None = None
    content: str | None = None
    finish_reason: str | None = None
    speed: str | None = None


def chat(connection: Connection, text: str | None, effort: str | None) -> None:
    """Answers `text` and any piped input once. With neither, it chats until the user leaves."""
    piped = ""
    if not sys.stdin.isatty():
        piped = sys.stdin.buffer.read().decode(errors="replace").strip()
    question = "\n\n".join(part for part in (text, piped) if part)
    if question:
        _run_turn(connection, [], question, effort)
    elif sys.stdin.isatty():
        _run_interactively(connection, effort)
    else:
        raise LuceboxError("there is nothing to ask: give a question, or use a terminal")


def _run_interactively(connection: Connection, effort: str | None) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (The import gives input() line editing and a history.)

    console.print(f"{connection.model} on {connection.url}. {HELP}", style="dim")
    messages: list[Json] = []
    while True:
        try:
            text = input("\n> ").strip()
            if text == "/clear":
                messages = []
            elif text:
                messages = _run_turn(connection, messages, text, effort)
        except ServerError as error:
            console.print(str(error), style="red")
        except KeyboardInterrupt:
            console.print()
        except EOFError:
            console.print()
            return


def _run_turn(
    connection: Connection, history: list[Json], text: str, effort: str | None
) -> list[Json]:
    """Prints the reply as it streams in, and returns the history with this turn added."""
    # Undecodable input arrives as lone surrogates, which UTF-8 cannot encode.
    text = text.encode(errors="replace").decode()
    messages = [*history, {"role": "user", "content": text}]
    reply = ""
    has_reasoning = False
    finish_reason = None
    speed = None
    for piece in _stream_reply(connection, messages, effort):
        finish_reason = piece.finish_reason or finish_reason
        speed = piece.speed or speed
        if piece.reasoning:
            console.print(CONTROL_CHARACTERS.sub("", piece.reasoning), style="dim", end="")
            has_reasoning = True
        if piece.content:
            if has_reasoning and not reply:
                console.print("\n")
            _print_content(piece.content)
            reply += piece.content
    print(flush=True)
    if speed:
        remark = ", cut at the limit" if finish_reason == "length" else ""
        console.print(f"{speed}{remark}", style="dim")
    return [*messages, {"role": "assistant", "content": reply}]


def _stream_reply(
    connection: Connection, messages: list[Json], effort: str | None
) -> Iterator[_ReplyPiece]:
    body: Json = {"messages": messages, "stream_options": {"include_usage": True}}
    if effort:
        body["reasoning_effort"] = "none" if effort == "off" else effort
    with connection.translate_errors():
        for chunk in connection.stream("/v1/chat/completions", body):
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {}
                yield _ReplyPiece(
                    reasoning=delta.get("reasoning_content"),
                    content=delta.get("content"),
                    finish_reason=choice.get("finish_reason"),
                )
            usage = chunk.get("usage") or {}
            if timings := usage.get("timings"):
                rate = timings["decode_tokens_per_sec"]
                yield _ReplyPiece(speed=f"{usage['completion_tokens']} tokens, {rate} tokens/s")


def _print_content(text: str) -> None:
    if sys.stdout.isatty():
        text = CONTROL_CHARACTERS.sub("", text)
    print(text, end="", flush=True)
