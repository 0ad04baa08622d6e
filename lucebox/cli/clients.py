"""Commands that talk to a model: a chat, or a coding agent."""

import sys
from typing import Annotated, Literal

import typer

from lucebox.cli.flags import ApiKey, Url
from lucebox.cli.passing import Agent, LaunchesAgent, agent_args_with_model, is_model_before_agent
from lucebox.console import warn
from lucebox.host.scripts import exec_host_command
from lucebox.settings import Effort, load_settings, read_environment

commands = typer.Typer()

Model = Annotated[
    str | None, typer.Option(help="A name from `lucebox ls`. By default, the server's own model.")
]
ThinkingEffort = Annotated[
    Literal["off", Effort] | None,
    typer.Option(help="The reasoning effort. By default, the server's."),
]
Question = Annotated[
    list[str] | None, typer.Argument(help="Ask one question and exit. Piped input is appended.")
]


@commands.command()
def run(
    model: Annotated[
        str, typer.Argument(help="A name from `lucebox ls`, a Hugging Face id, a folder or a file.")
    ],
    text: Question = None,
    effort: ThinkingEffort = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Chat with a model, which is downloaded and served if need be."""
    from lucebox.cli.providing import server_with_model
    from lucebox.clients import terminal
    from lucebox.clients.chat import print_embedding, read_question
    from lucebox.inventory.description import Ability

    settings = load_settings(model=model)
    if settings.runtime == "docker" and not read_environment().in_image:
        exec_host_command(sys.argv[1:])
    question = read_question(text)
    with server_with_model(settings, url, api_key) as (server, listed):
        if Ability.EMBEDDING in listed.abilities:
            print_embedding(server, listed, question)
        else:
            terminal.chat(server, listed, question, effort)


@commands.command()
def chat(
    text: Question = None,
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


@commands.command(cls=LaunchesAgent)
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
    listed = None if model is None else find_model(server, model)
    if model is not None and not listed:
        error = unknown_model_error(server, model)
        if is_model_before_agent(context):
            raise error
        args = agent_args_with_model(context)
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
