"""The command that starts a coding agent, and what it is told about the server."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

from lucebox.errors import LuceboxError
from lucebox.files import write_result

MAX_REPLY_TOKENS = 32_000  # The agents ask for this many by default.


class Endpoint(NamedTuple):
    url: str
    api_key: str
    model: str
    context: int
    takes_images: bool

    @property
    def modalities(self) -> list[str]:
        return ["text", "image"] if self.takes_images else ["text"]

    @property
    def openai_url(self) -> str:
        return f"{self.url}/v1"

    @property
    def reply_tokens(self) -> int:
        """Agents reserve this much of the context, so the cap leaves room for their history."""
        return min(MAX_REPLY_TOKENS, self.context // 4)


@dataclass
class AgentCommand:
    argv: list[str]
    variables: dict[str, str]
    install: str  # the command that installs the agent
    files: dict[Path, str] = field(default_factory=dict)  # for what no variable or flag can set
    default_args: list[str] = field(default_factory=list)  # used if the user gives no arguments

    def write_files(self) -> None:
        for path, text in self.files.items():
            write_result(path, text)

    def as_shell(self) -> str:
        lines = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " \\\n".join([*lines, shlex.join(self.argv)])

    def exec(self) -> NoReturn:
        program = self.argv[0]
        try:
            os.execvpe(program, self.argv, os.environ | self.variables)
        except FileNotFoundError:
            raise LuceboxError(f"{program} is not on the PATH: run `{self.install}`") from None
        except OSError as error:
            raise LuceboxError(f"cannot run {program}: {error.strerror}") from None
