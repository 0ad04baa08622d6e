"""Commands that use a running server: a coding agent, or a chat."""

import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from lucebox.cli.target import Key, Url, target
from lucebox.console import warn
from lucebox.errors import LuceboxError
from lucebox.settings import Effort, load_settings

if TYPE_CHECKING:
    from lucebox.clients.terminal import Chatter

AGENT_CONTEXT = 32768  # their own instructions and tools take up to half of this

commands = typer.Typer()


@commands.command(context_settings={"ignore_unknown_options": True})
def launch(
    agent: Annotated[Literal["claude", "codex", "opencode"], typer.Argument(help="Which agent.")],
    words: Annotated[
        list[str] | None, typer.Argument(help="For the agent; after --, if they look like ours.")
    ] = None,
    url: Url = None,
    api_key: Key = None,
    show: Annotated[bool, typer.Option("--print", help="Show the command instead.")] = False,
) -> None:
    """Start a coding agent against the server. Its own configuration stays as it is."""
    from lucebox.clients.agents import AGENTS, Endpoint

    client, key = _connect(url, api_key)
    if not client.context:
        raise LuceboxError(f"{client.url} does not say how long its context is")
    if client.context < AGENT_CONTEXT:
        warn(f"a context of {client.context} tokens is little for an agent: see --max-ctx")
    # Agents want a key even where the server does not.
    plan = AGENTS[agent](Endpoint(client.url, key or "none", client.model, client.context))
    plan.words.extend(words or ())
    if show:
        print(plan.as_shell())
    else:
        plan.start()


@commands.command()
def chat(
    text: Annotated[str | None, typer.Argument(help="Ask just this; a pipe adds to it.")] = None,
    effort: Annotated[
        Literal["off", Effort] | None, typer.Option(help="Of thinking. By default, the server's.")
    ] = None,
    url: Url = None,
    api_key: Key = None,
) -> None:
    """Chat with the server in this terminal."""
    from lucebox.clients.terminal import answer, converse

    client, _ = _connect(url, api_key)
    wish = "none" if effort == "off" else effort
    piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode(errors="replace")
    if question := "\n\n".join(filter(None, (text, piped.strip()))):
        answer(client, [], question, wish)
    elif sys.stdin.isatty():
        converse(client, wish)
    else:
        raise LuceboxError("there is nothing to ask: give a question, or use a terminal")


def _connect(url: str | None, api_key: str | None) -> "tuple[Chatter, str | None]":
    from lucebox.bench.client import ServerError
    from lucebox.clients.terminal import Chatter

    address, key = target(load_settings(), url, api_key)
    try:
        return Chatter(address, key), key
    except ServerError as error:
        if error.status or url:
            raise
        raise LuceboxError(f"{error}. Run `lucebox serve` or `lucebox start` first") from None
