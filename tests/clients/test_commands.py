"""Tests `launch`, `chat`, help and completion, as a user runs them. The agents are stubs."""

import json
import os
import pty
import signal
import socket
import subprocess
import tomllib

import pytest
import typer

from lucebox.cli.main import app
from support.serving import COMMAND, wait_until

PRINT_ARGV_AND_ENVIRONMENT = 'printf "%s\\0" "$@" --- ; env -0'


def launched(host, server, agent, *args):
    """Returns the arguments and the variables that the agent got."""
    host.has(agent, PRINT_ARGV_AND_ENVIRONMENT)
    output = host.run("launch", agent, "--url", server.url, *args).stdout
    given, _, variables = output.partition("---\0")
    assignments = [line.split("=", 1) for line in variables.split("\0") if line]
    return given.split("\0")[:-1], dict(assignments)


def test_claude_gets_the_model_for_every_role_and_not_the_users_key(host, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's own")
    argv, variables = launched(host, server, "claude", "--api-key", "k", "--", "--print", "hi")
    assert argv == ["--print", "hi"]
    assert variables["ANTHROPIC_BASE_URL"] == server.url
    assert (variables["ANTHROPIC_AUTH_TOKEN"], variables["ANTHROPIC_API_KEY"]) == ("k", "")
    assert variables["ANTHROPIC_MODEL"] == variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "tiny"
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "4096"


def test_codex_gets_toml_and_keeps_the_key_out_of_the_process_list(host, server):
    argv, variables = launched(host, server, "codex", "--api-key", "sesame", "exec", "--json")
    config = tomllib.loads("\n".join(argv[1:-2:2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == ("tiny", 4096)
    assert provider["base_url"] == f"{server.url}/v1" and argv[-2:] == ["exec", "--json"]
    assert variables[provider["env_key"]] == "sesame" and "sesame" not in str(argv)


def test_what_is_printed_runs_in_a_shell(host, server):
    host.has("opencode", 'echo "$OPENCODE_CONFIG_CONTENT"')
    printed = host.run("launch", "opencode", "--print", "--url", server.url)
    assert not host.calls and "little for an agent" in printed.stderr
    config = json.loads(subprocess.check_output(["bash", "-c", printed.stdout]))
    assert config["model"] == config["small_model"] == "lucebox/tiny"
    limit = config["provider"]["lucebox"]["models"]["tiny"]["limit"]
    assert limit == {"context": 4096, "output": 1024}


def test_a_missing_agent_or_server_is_explained(host, server, monkeypatch):
    monkeypatch.setenv("PATH", str(host.folder))
    assert "npm install -g @openai/codex" in host.refusal(
        "launch", "codex", "--url", server.url, lines=2
    )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("LUCEBOX_PORT", str(closed.getsockname()[1]))
        assert "Run `lucebox serve`" in host.refusal("chat", "hi")


def test_a_piped_chat_prints_only_the_answer(server):
    server.model.says("<think>Hm.</think>Yes.")
    argv = [*COMMAND, "chat", "Is this a poem?", "--effort", "low", "--url", server.url]
    result = subprocess.run(argv, input="Tides turn", capture_output=True, text=True, check=True)
    assert result.stdout == "Yes.\n" and "Is this a poem?\n\nTides turn" in server.model.prompt
    assert result.stderr.startswith("Hm.") and "tokens/s" in result.stderr


def test_a_chat_in_a_terminal(server, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    controller, terminal = pty.openpty()
    argv = [*COMMAND, "chat", "--effort", "low", "--url", server.url]
    process = subprocess.Popen(argv, stdin=terminal, stdout=terminal, stderr=terminal)

    def screen_after(keys, until="\n> "):
        os.write(controller, keys.encode())
        screen = b""
        while until.encode() not in screen:
            screen += os.read(controller, 4096)
        return screen.decode()

    try:
        screen_after("")
        server.model.says("<think>H</think>Yes\x1b[2J")
        screen = screen_after("one\n")
        assert "\x1b[2mH\x1b[0m" in screen and "Yes[2J" in screen and "tokens/s" in screen
        server.model.says("<think></think>" + "long " * 500, delay=0.02)
        screen_after("two\n", until="long")
        assert "one<|im_end|>" in server.model.prompt
        process.send_signal(signal.SIGINT)
        screen_after("")
        wait_until(lambda: server.load == (0, 0), 10)
        server.model.says("")
        assert "maximum context" in screen_after("x" * 4090 + "\n")
        screen_after("/clear\n")
        screen_after("three\n")
        assert "one" not in server.model.prompt
        os.write(controller, b"\x04")
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(controller)
        os.close(terminal)


def test_every_command_and_option_has_help():
    commands = [typer.main.get_command(app)]
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        assert command.help, command.name
        for option in (p for p in command.params if p.param_type_name == "option"):
            assert option.help, (command.name, option.name)
    assert len(commands) > 20


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("launch co", ["codex"]),
        ("serve --quant q", ["q8_0", "q4_k"]),
        ("config set max_c", ["max_ctx"]),
    ],
)
def test_completion(host, monkeypatch, typed, expected):
    monkeypatch.setenv("_LUCEBOX_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"lucebox {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert host.run().stdout.split() == expected
