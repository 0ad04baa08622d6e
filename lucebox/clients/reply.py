"""Prints a chat's reply as it streams in. The answer goes to stdout, and all else to stderr."""

import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from lucebox.bench.connection import Json, ServerApi, ServerError
from lucebox.console import console

# These are removed, so that a model cannot send escape sequences to the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Piece(NamedTuple):
    reasoning: str | None = None
    content: str | None = None
    finish_reason: str | None = None
    speed: str | None = None


class Reply:
    def __init__(self) -> None:
        self.text = ""  # This is what has been printed, also if the reply is cut off.
        self._has_reasoning = False

    def print_from(self, server: ServerApi, body: Json) -> None:
        finish_reason = None
        speed = None
        try:
            for piece in _stream(server, body):
                finish_reason = piece.finish_reason or finish_reason
                speed = piece.speed or speed
                self._print(piece)
        except ServerError:
            if self.text or self._has_reasoning:
                console.print()  # The error starts on a line of its own.
            raise
        print(flush=True)
        if speed:
            remark = ", cut at the limit" if finish_reason == "length" else ""
            console.print(f"{speed}{remark}", style="dim")

    def _print(self, piece: _Piece) -> None:
        if piece.reasoning:
            console.print(CONTROL_CHARACTERS.sub("", piece.reasoning), style="dim", end="")
            self._has_reasoning = True
        if piece.content:
            if self._has_reasoning and not self.text:
                console.print("\n")
            self.text += piece.content
            _print_content(piece.content)


def _stream(server: ServerApi, body: Json) -> Iterator[_Piece]:
    body = body | {"stream_options": {"include_usage": True}}
    with server.translate_errors():
        for chunk in server.stream("/v1/chat/completions", body):
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {}
                yield _Piece(
                    reasoning=delta.get("reasoning_content"),
                    content=delta.get("content"),
                    finish_reason=choice.get("finish_reason"),
                )
            usage = chunk.get("usage") or {}
            if timings := usage.get("timings"):
                rate = timings["decode_tokens_per_sec"]
                yield _Piece(speed=f"{usage['completion_tokens']} tokens, {rate} tokens/s")


def _print_content(text: str) -> None:
    if sys.stdout.isatty():
        text = CONTROL_CHARACTERS.sub("", text)
    print(text, end="", flush=True)
