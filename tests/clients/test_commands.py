"""Tests `chat`, help and completion, as a user runs them."""

import re
import socket
import subprocess
from pathlib import Path

import pytest
import typer

from lucebox.cli.app import app
from lucebox.settings.schema import SECTIONS, flag_for
from support.commands import invoke, root_command
from support.host import ROOT
from support.serving import COMMAND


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


def test_a_chat_into_a_full_disk_names_the_cause(server):
    server.model.says("Yes.")
    argv = [*COMMAND, "chat", "Is this a poem?", "--url", server.url]
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(argv, input="", stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode and "Traceback" not in result.stderr
    assert "No space left on device" in result.stderr


def help_of(*words):
    status, output, _ = invoke(*words)
    assert status == 0, words
    return output


def test_h_is_help_for_every_command():
    for words in [*([name] for name in root_command().commands), ["config", "set"]]:
        assert help_of(*words, "-h").startswith(f"Usage: lucebox {' '.join(words)} ")


def test_the_help_has_a_group_for_every_command_and_flag():
    assert "Other:" not in help_of("-h")
    text = help_of("serve", "-h")
    assert "Other:" not in text and "--temporary" not in text
    flags = re.findall(r"(?m)^  (--[\w-]+)", text)
    assert flags[:3] == ["--host", "--port", "--max-ctx"] and len(flags) == len(set(flags))
    served = [
        name for name, section in SECTIONS.items() if section != "service" and name != "model"
    ]
    assert set(map(flag_for, served)) <= set(flags)


def test_what_the_page_on_switching_offers_exists():
    root = root_command()
    page = (ROOT / "docs/switching.md").read_text()
    lines = re.findall(r"(?m)(?:`|^)lucebox ([a-z][^`#\n]*)", page.replace("lucebox reads", ""))
    for row in re.findall(r"(?m)^\|[^|]*\|(.*)", page):
        lines += [f"serve {flags}" for flags in re.findall(r"`(--\w[^`]*)`", row)]
    assert len(lines) > 50
    for line in lines:
        name, *args = line.split()
        command = root.get_command(None, name)
        assert command, line
        known = {flag for each in command.params for flag in each.opts + each.secondary_opts}
        assert {arg for arg in args if arg.startswith("-")} <= known, line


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
