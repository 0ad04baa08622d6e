"""Parses the commands that hand the flags they do not know on to another program."""

import copy
from itertools import takewhile
from typing import Any, Literal, get_args

import typer
from typer.core import TyperCommand

Agent = Literal["claude", "codex", "opencode", "aider", "pi", "hermes", "openclaw", "qwen-code"]


class PassesArguments(TyperCommand):
    """With -h among its own flags, click would also find it within others, such as `-oshort`."""

    ends_of_own_arguments: tuple[str, ...] = ("--",)

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.context_settings.update(ignore_unknown_options=True, help_option_names=["--help"])

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["typed"] = list(args)
        return super().parse_args(ctx, ["--help"] if "-h" in self.own_arguments(args) else args)

    @classmethod
    def own_arguments(cls, args: list[str]) -> list[str]:
        """Returns those that cannot be meant for the other program."""
        return list(takewhile(lambda arg: arg not in cls.ends_of_own_arguments, args))


class LaunchesAgent(PassesArguments):
    """The agents have -h and --model too, so after an agent's name these may be its own."""

    ends_of_own_arguments = ("--", *get_args(Agent))


def is_model_before_agent(context: typer.Context) -> bool:
    own = LaunchesAgent.own_arguments(context.meta["typed"])
    return any(arg.partition("=")[0] == "--model" for arg in own)


def agent_args_with_model(context: typer.Context) -> list[str]:
    """Parses the line again, and leaves --model in its place among the agent's arguments."""
    command = copy.copy(context.command)
    command.params = [parameter for parameter in command.params if parameter.name != "model"]
    return list(command.make_context(context.info_name, context.meta["typed"]).params["args"])
