"""Commands that use a running server: a coding agent, or a chat."""

from typing import Annotated, Literal

import typer

from lucebox.cli.flags import ApiKey, Url
from lucebox.settings import Effort, load_settings

commands = typer.Typer()

Agent = Literal["claude", "codex", "opencode", "aider", "pi", "hermes", "openclaw", "qwen-code"]


@commands.command(context_settings={"ignore_unknown_options": True})
def launch(
    agent: Annotated[Agent, typer.Argument(help="Which agent.")],
    args: Annotated[
        list[str] | None, typer.Argument(help="Extra arguments for the agent. Put them after --.")
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    max_ctx: Annotated[
        str | None, typer.Option(help="The context length, for a router that does not tell it.")
    ] = None,
    print_only: Annotated[bool, typer.Option("--print", help="Show the command instead.")] = False,
) -> None:
    """Start a coding agent against the server. Its own configuration stays as it is."""
    from lucebox.clients.agents import agent_command
    from lucebox.clients.connect import connect

    settings = load_settings(max_ctx=max_ctx)
    connection = connect(settings, url, api_key)
    if max_ctx:
        connection.context = settings.max_ctx
    command = agent_command(agent, connection, args or [])
    command.write_files()
    if print_only:
        print(command.as_shell())
    else:
        command.exec()


@commands.command()
def chat(
    text: Annotated[
        str | None, typer.Argument(help="Ask one question and exit. Piped input is appended.")
    ] = None,
    effort: Annotated[
        Literal["off", Effort] | None,
        typer.Option(help="The reasoning effort. By default, the server's."),
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Chat with the server in this terminal."""
    from lucebox.clients import terminal
    from lucebox.clients.connect import connect

    terminal.chat(connect(load_settings(), url, api_key), text, effort)
