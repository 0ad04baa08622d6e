"""Takes a real coding agent through a tool call and a follow-up, and writes down what it sent.

It runs as a script, inside a network namespace that has only loopback:

    agents.py FOLDER AGENT MODEL [real]

FOLDER has the agent in `bin` and the user's files in `home`, and gets `report.json`.
"""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lucebox.loader.model import load_model
from lucebox.settings import load_settings
from support.acting import API_KEY, Actor, Recorder
from support.outside import bring_up_loopback
from support.serving import COMMAND, in_thread

SECRET = "marmalade"
TASK = "Use a tool to read the file {}, then tell me the password in it."
FOLLOW_UP = "Now spell that password in capitals."
BRIEF = "You are a coding agent. Use your tools."
EDIT = f"note.txt\n```\nThe password was {SECRET}.\n```"  # in aider's format for a whole file


class Agent(NamedTuple):
    first_turn: list[str]  # the arguments before the user's text
    second_turn: list[str]
    tool: str | None = None  # It reads the note. aider has no tools.
    parameter: str = "command"
    argument: str = "cat {}"


CODEX = ["exec", "--skip-git-repo-check"]
AIDER = ["note.txt", "--no-git", "--no-pretty", "--no-show-release-notes"]
HERMES = ["chat", "--quiet"]
OPENCLAW = ["agent", "--local", "--agent", "main", "--message"]
AGENTS = {
    "claude": Agent(["-p"], ["--continue", "-p"], "Bash"),
    "codex": Agent(CODEX, [*CODEX, "resume", "--last"], "exec_command", "cmd"),
    "opencode": Agent(["run"], ["run", "--continue"], "bash"),
    "aider": Agent([*AIDER, "--message"], [*AIDER, "--restore-chat-history", "--message"]),
    "pi": Agent(["-p"], ["--continue", "-p"], "bash"),
    "hermes": Agent([*HERMES, "--query"], [*HERMES, "--continue", "--query"], "terminal"),
    "openclaw": Agent(OPENCLAW, OPENCLAW, "exec"),
    "qwen-code": Agent([], ["--continue"], "read_file", "file_path", "{}"),
}


def line_for(agent, note, prompt):
    if not agent.tool:
        return SECRET.upper() if FOLLOW_UP in prompt else EDIT
    if f'"name": "{agent.tool}"' not in prompt:
        return "A note"
    if SECRET not in prompt:
        call = {"name": agent.tool, "arguments": {agent.parameter: agent.argument.format(note)}}
        return f"<tool_call>{json.dumps(call)}</tool_call>"
    return SECRET.upper() if FOLLOW_UP in prompt else f"It is {SECRET}."


def slimmed(agent, home):
    """Returns the arguments that give a real model as little to read as the agent allows."""
    if agent == "claude":
        return ["--system-prompt", BRIEF, "--tools=Read", "--disable-slash-commands"]
    if agent == "codex":
        return [
            "--disable=multi_agent",
            "--disable=goals",
            "-c",
            "include_permissions_instructions=false",
        ]
    build = {"prompt": BRIEF, "permission": {"*": "deny", "read": "allow"}}
    (home / ".config/opencode").mkdir(parents=True)
    (home / ".config/opencode/opencode.json").write_text(json.dumps({"agent": {"build": build}}))
    return []


def converse(agent, url, folder, note, extra):
    launch = [*COMMAND, "launch", agent, "--url", url, "--api-key", API_KEY, "--", *extra]
    for arguments in (
        [*AGENTS[agent].first_turn, TASK.format(note)],
        [*AGENTS[agent].second_turn, FOLLOW_UP],
    ):
        result = subprocess.run(
            [*launch, *arguments],
            env={"HOME": str(folder / "home"), "PATH": f"{folder / 'bin'}:/usr/bin:/bin"},
            cwd=note.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=3000,
        )
        yield {"status": result.returncode, "out": result.stdout, "errors": result.stderr}


def main(folder, agent, path, real=None):
    bring_up_loopback()
    note = folder / "home/project/note.txt"
    note.parent.mkdir(parents=True)
    note.write_text(f"The password is {SECRET}.\n")
    options = (
        {"think_max_tokens": 128}
        if real
        else {"quant": "none", "speculation": "off", "max_ctx": 400_000}
    )
    settings = load_settings(model=path, api_key=API_KEY, **options)
    model = load_model(settings)
    if not real:
        model = replace(model, program=Actor(model, partial(line_for, AGENTS[agent], note)))
    with in_thread(model, settings) as server:
        recorder = Recorder(server.chat_engine, model.tokenizer)
        extra = slimmed(agent, folder / "home") if real else []
        turns = list(converse(agent, server.url, folder, note, extra))
    report = {"turns": turns} | recorder.report()
    (folder / "report.json").write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
