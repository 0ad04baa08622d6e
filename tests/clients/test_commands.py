"""Tests `chat`, help and completion, as a user runs them."""

import os
import pty
import signal
import socket
import subprocess

import pytest
import typer

from lucebox.cli.app import app
from support.serving import COMMAND, wait_until


def test_a_missing_server_is_explained(host, monkeypatch):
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
