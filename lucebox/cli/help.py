"""Sorts the commands, and the flags of `serve`, into groups in the help."""

from collections.abc import Iterable, Mapping
from typing import Any

from typer.core import TyperCommand, TyperGroup

from lucebox.settings.schema import SECTIONS

HELP_WIDTH = 120
ALIASES = {"list": "ls"}
COMMAND_GROUPS = {
    "Chat and serve": ("run", "serve", "chat", "launch"),
    "Models": ("pull", "ls", "ps", "stop", "rm", "download-models", "models"),
    "This machine": ("check", "configure", "config"),
    "The service": (
        *("status", "install", "uninstall", "start", "restart", "enable", "disable", "logs"),
    ),
    "Docker": ("build", "print-run"),
    "Measure": ("smoke", "bench", "benchmark", "profile"),
}
COMMON_FLAGS = (
    *("host", "port", "max_ctx", "device", "quant", "threads", "api_key", "allow_origin"),
    *("keep_alive", "reasoning_default", "help"),
)
SECTION_TITLES = {
    "server": "Server",
    "model": "Model",
    "engine": "Devices and engine",
    "thinking": "Thinking and output limits",
    "tools": "Templates and tools",
    "cache": "Caches",
    "speculation": "Speculative decoding",
    "compression": "Prompt compression",
    "service": "Service",
}

# click's classes are `Any` here, since typer has its own copy of them in some releases.


class GroupedCommands(TyperGroup):
    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        return super().get_command(ctx, ALIASES.get(cmd_name, cmd_name))

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        rows = {
            name: (name, command.get_short_help_str(HELP_WIDTH))
            for name, command in self.commands.items()
            if not command.hidden
        }
        _write_groups(formatter, COMMAND_GROUPS, rows)


class GroupedFlags(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = {
            str(parameter.name): row
            for parameter in self.get_params(ctx)
            if (row := parameter.get_help_record(ctx))
        }
        sections = SECTIONS | {"max_tokens": SECTIONS["default_max_tokens"]}
        groups: dict[str, Iterable[str]] = {"Arguments": ["model"], "Common options": COMMON_FLAGS}
        for section, title in SECTION_TITLES.items():
            groups[title] = [name for name in sections if sections[name] == section]
        _write_groups(formatter, groups, rows)


def _write_groups(
    formatter: Any, groups: Mapping[str, Iterable[str]], rows: dict[str, tuple[str, str]]
) -> None:
    """A row goes in the first group that names it, or else in a last one."""
    for title, names in {**groups, "Other": list(rows)}.items():
        if group := [rows.pop(name) for name in names if name in rows]:
            with formatter.section(title):
                formatter.write_dl(group)
