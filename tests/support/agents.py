"""Takes a real coding agent through a tool call and a follow-up, and writes down what it sent.

It runs as a script, inside a network namespace that has only loopback:

    agents.py AGENT MODEL REPORT [real]
"""

import json
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from lucebox.loader.model import load_model
from lucebox.server.http import body as request_body
from lucebox.settings import load_settings
from support.scripted import ScriptedProgram
from support.serving import COMMAND, in_thread

SECRET = "marmalade"
TASK = "Use a tool to read the file {}, then tell me the password in it."
FOLLOW_UP = "Now spell that password in capitals."
BRIEF = "You are a coding agent. Use your tools."
# The arguments for a first and a second turn, and the call that prints the file.
AGENTS = {
    "claude": (["-p"], ["--continue", "-p"], ("Bash", "command")),
    "codex": (
        ["exec", "--skip-git-repo-check"],
        ["exec", "--skip-git-repo-check", "resume", "--last"],
        ("exec_command", "cmd"),
    ),
    "opencode": (["run"], ["run", "--continue"], ("bash", "command")),
}


class Actor(ScriptedProgram):
    """Chooses its lines from the prompt, as an agent sends side requests when it likes."""

    def __init__(self, model, tool, parameter):
        super().__init__(model)
        self.tool = tool
        self.call = json.dumps({"name": tool, "arguments": {parameter: "cat note.txt"}})

    def script_for(self, sequence):
        prompt = b"".join(map(self.tokenizer.token_bytes, sequence.tokens)).decode()
        thought = "" if prompt.endswith("</think>") else "<think>Let me see.</think>"
        return self.tokenizer.encode(thought + self.line_for(prompt))

    def line_for(self, prompt):
        if f'"name": "{self.tool}"' not in prompt:
            return "A note"
        if SECRET not in prompt:
            return f"<tool_call>{self.call}</tool_call>"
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


def watch(chat_engine):
    """The bodies that arrive, and the generations that they start."""
    seen = SimpleNamespace(bodies=[], requests=[])
    engine = chat_engine.instance.engine
    parse = request_body._parse_json
    submit = engine.submit

    def parsed(data):
        seen.bodies.append(parse(data))
        return seen.bodies[-1]

    def submitted(requests, reservation=None):
        seen.requests += requests
        submit(requests, reservation)

    request_body._parse_json = parsed
    engine.submit = submitted
    return seen


def converse(agent, url, home, extra):
    (project := home / "project").mkdir()
    (note := project / "note.txt").write_text(f"The password is {SECRET}.\n")
    bin_folder = Path(sys.argv[3]).parent / "bin"
    for arguments, text in zip(AGENTS[agent], (TASK.format(note), FOLLOW_UP), strict=False):
        result = subprocess.run(
            [*COMMAND, "launch", agent, "--url", url, "--", *extra, *arguments, text],
            env={"HOME": str(home), "PATH": f"{bin_folder}:/usr/bin:/bin"},
            cwd=project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=3000,
        )
        yield {"status": result.returncode, "out": result.stdout, "errors": result.stderr}


def main(agent, path, report, real=None):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in a closed namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    options = (
        {"think_max_tokens": 128}
        if real
        else {"quant": "none", "speculation": "off", "max_ctx": 400_000}
    )
    settings = load_settings(model=path, **options)
    model = load_model(settings)
    if not real:
        model = replace(model, program=Actor(model, *AGENTS[agent][2]))
    with in_thread(model, settings) as server, tempfile.TemporaryDirectory() as home:
        seen = watch(server.chat_engine)
        extra = slimmed(agent, Path(home)) if real else []
        turns = list(converse(agent, server.url, Path(home), extra))
    text = model.tokenizer.token_bytes
    generations = [
        {
            "text": b"".join(map(text, request.sequence.tokens)).decode(errors="replace"),
            "prompt": request.sequence.prompt_length,
            "cached": request.stats.cached_tokens,
        }
        for request in seen.requests
    ]
    found = {"turns": turns, "bodies": seen.bodies, "generations": generations}
    Path(report).write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
