"""Commands that talk to a model: a chat, or a coding agent."""

import copy
import sys
from contextlib import ExitStack
from typing import Annotated, Literal

import typer

from lucebox.cli.flags import ApiKey, Url
from lucebox.cli.help import PassesArguments
from lucebox.console import console, warn
from lucebox.errors import LuceboxError
from lucebox.host.scripts import exec_host_command
from lucebox.settings import Effort, Settings, load_settings, read_environment

commands = typer.Typer()

Agent = Literal["claude", "codex", "opencode", "aider", "pi", "hermes", "openclaw", "qwen-code"]
Model = Annotated[
    str | None, typer.Option(help="A name from `lucebox ls`. By default, the server's own model.")
]
ThinkingEffort = Annotated[
    Literal["off", Effort] | None,
    typer.Option(help="The reasoning effort. By default, the server's."),
]
QUESTION_HELP = "Ask one question and exit. Piped input is appended."


@commands.command()
def run(
    model: Annotated[
        str, typer.Argument(help="A name from `lucebox ls`, a Hugging Face id, a folder or a file.")
    ],
    text: Annotated[list[str] | None, typer.Argument(help=QUESTION_HELP)] = None,
    effort: ThinkingEffort = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Chat with a model, which is downloaded and served if need be."""
    from lucebox.bench.connection import ServerApi
    from lucebox.clients import terminal
    from lucebox.clients.chat import print_embedding, read_question
    from lucebox.clients.connect import connect, find_running
    from lucebox.clients.served_models import find_model, require_model
    from lucebox.host.temporary import temporary_server
    from lucebox.inventory.description import Ability

    settings = load_settings(model=model)
    if settings.runtime == "docker" and not read_environment().in_image:
        exec_host_command(sys.argv[1:])
    question = read_question(" ".join(text or ()))

    server = connect(settings, url, api_key) if url else find_running(settings, api_key)
    listed = None
    if server:
        listed = require_model(server, model) if url else find_model(server, model)
    if server and not listed:
        listed = find_model(server, _pull(settings))
    with ExitStack() as stack:
        if not server or not listed:
            if server:
                console.print(f"{server.url} does not offer {model}, so it is served for now")
            own_url = stack.enter_context(temporary_server(model))
            server = ServerApi(own_url, settings.plain("api_key"))
            listed = require_model(server, None)
        if Ability.EMBEDDING in listed.abilities:
            print_embedding(server, listed, question)
        else:
            terminal.chat(server, listed, question, effort)


def _pull(settings: Settings) -> str:
    """Downloads the model unless it is here, and returns the name that a server would know."""
    from lucebox.host.downloads import download
    from lucebox.inventory.tables import with_own_table
    from lucebox.loader.find import find_model

    typed = str(settings.model)
    settings = with_own_table(settings)
    location = find_model(settings)
    if location.is_remote:
        download(settings)
    elif location.path.is_relative_to(settings.models):
        return str(location.path.relative_to(settings.models))
    return typed


@commands.command()
def chat(
    text: Annotated[str | None, typer.Argument(help=QUESTION_HELP)] = None,
    model: Model = None,
    effort: ThinkingEffort = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Chat with the running server in this terminal."""
    from lucebox.clients import terminal
    from lucebox.clients.chat import read_question
    from lucebox.clients.connect import connect
    from lucebox.clients.served_models import require_model

    server = connect(load_settings(), url, api_key)
    terminal.chat(server, require_model(server, model), read_question(text), effort)


@commands.command(cls=PassesArguments)
def launch(
    context: typer.Context,
    agent: Annotated[Agent, typer.Argument(help="Which agent.")],
    args: Annotated[
        list[str] | None, typer.Argument(help="Extra arguments for the agent. Put them after --.")
    ] = None,
    model: Model = None,
    url: Url = None,
    api_key: ApiKey = None,
    max_ctx: Annotated[
        str | None, typer.Option(help="The context length, for a router that does not tell it.")
    ] = None,
    print_only: Annotated[bool, typer.Option("--print", help="Show the command instead.")] = False,
) -> None:
    """Start a coding agent against the server. Its own configuration stays as it is."""
    from lucebox.clients.agents import agent_command
    from lucebox.clients.connect import connect, connect_to_chat_model
    from lucebox.clients.served_models import find_model, require_model, unknown_model_error

    settings = load_settings(max_ctx=max_ctx)
    server = connect(settings, url, api_key)
    listed = find_model(server, model) if model else None
    if model and not listed:
        error = unknown_model_error(server, model)
        args = _args_with_model(context, error)
        warn(f"--model goes to {agent} as it is, since {error}")
    connection = connect_to_chat_model(server, listed or require_model(server, None))
    if max_ctx:
        connection.context = settings.max_ctx
    command = agent_command(agent, connection, args or [])
    command.write_files()
    if print_only:
        print(command.as_shell())
    else:
        command.exec()


def _args_with_model(context: typer.Context, error: LuceboxError) -> list[str]:
    """Reads the line again, and leaves --model in its place among the agent's own arguments."""
    typed: list[str] = context.meta["typed"]
    if any(arg.startswith("--model") for arg in typed[: typed.index(context.params["agent"])]):
        raise error
    command = copy.copy(context.command)
    command.params = [parameter for parameter in command.params if parameter.name != "model"]
    return list(command.make_context(context.info_name, typed).params["args"])
