"""A chat in the terminal. Answers go to stdout, and all else to stderr."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from lucebox.bench.client import Client, Json, ServerError
from lucebox.console import console

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not drive the terminal
HELP = "/clear starts afresh, Ctrl-C stops a reply, and Ctrl-D leaves."


class Chatter(Client):
    def chunks(self, messages: list[Json], effort: str | None) -> Iterator[Json]:
        """With the server's own defaults, which a benchmark's requests override."""
        fields: Json = dict.fromkeys(("max_tokens", "temperature", "chat_template_kwargs"))
        fields |= {"reasoning_effort": effort, "stream_options": {"include_usage": True}}
        with self._failures():
            yield from self._stream("/v1/chat/completions", messages, 0, fields)


def converse(client: Chatter, effort: str | None) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and a history)

    console.print(f"{client.model} on {client.url}. {HELP}", style="dim")
    messages: list[Json] = []
    while True:
        try:
            if (text := input("\n> ").strip()) == "/clear":
                messages = []
            elif text:
                messages = answer(client, messages, text, effort)
        except ServerError as error:
            console.print(str(error), style="red")
        except KeyboardInterrupt:
            console.print()
        except EOFError:
            console.print()
            return


def answer(client: Chatter, messages: list[Json], text: str, effort: str | None) -> list[Json]:
    """Prints the reply as it comes. Returns the longer conversation."""
    messages = [*messages, {"role": "user", "content": text.encode(errors="replace").decode()}]
    reply, has_thought, usage, is_cut = "", False, Json(), False
    for chunk in client.chunks(messages, effort):
        usage = chunk.get("usage") or usage
        for choice in chunk["choices"]:
            is_cut |= choice.get("finish_reason") == "length"
            if thought := choice["delta"].get("reasoning_content"):
                console.print(CONTROL.sub("", thought), style="dim", end="")
                has_thought = True
            if piece := choice["delta"].get("content"):
                if has_thought and not reply:
                    console.print("\n")
                print(CONTROL.sub("", piece) if sys.stdout.isatty() else piece, end="", flush=True)
                reply += piece
    print(flush=True)
    if timings := usage.get("timings"):
        speed = f"{usage['completion_tokens']} tokens, {timings['decode_tokens_per_sec']} tokens/s"
        console.print(speed + ", cut at the limit" * is_cut, style="dim")
    return [*messages, {"role": "assistant", "content": reply}]
