"""Tests the chat's prompt and commands, in a terminal."""

import re
import signal

import httpx
import pytest

from lucebox.bench.connection import ServerApi, ServerError
from lucebox.clients.reply import Reply
from support.commands import in_terminal
from support.serving import wait_until

UP = "\x1b[A"
PASTE = "\x1b[200~{}\x1b[201~"


def test_a_chat_in_a_terminal(server):
    with in_terminal("chat", "--effort", "low", "--url", server.url) as chat:
        assert "/help" in chat.type("")
        server.model.says("<think>H</think>Yes\x1b[2J")
        screen = chat.type("one\n")
        assert "\x1b[2mH\x1b[0m" in screen and "Yes[2J" in screen and "tokens/s" in screen

        server.model.says("<think></think>" + "long " * 500, delay=0.02)
        chat.type("two\n", until="long")
        assert "one<|im_end|>" in server.model.prompt
        chat.process.send_signal(signal.SIGINT)
        chat.type("")
        wait_until(lambda: server.load == (0, 0), 10)

        server.model.says("")
        assert "maximum context" in chat.type("x" * 4090 + "\n")
        assert "/model NAME" in chat.type("/?\n")
        assert "/sett is no command" in chat.type("/sett system\n")
        assert "takes nothing" in chat.type("/clear all\n")
        chat.type("/etc/hosts is what?\n")
        prompt = server.model.prompt
        assert re.search("one.*two.*long.*/etc/hosts is what", prompt, re.DOTALL)
        assert "xxx" not in prompt and "/sett" not in prompt

        chat.type("/clear\n")
        chat.type('"""three\n  /bye\nlines"""\n')
        chat.type(" /think\n")
        chat.type(UP + UP + "\n")
        prompt = server.model.prompt
        assert "two" not in prompt and "/think<|im_end|>" in prompt
        assert prompt.count("user\nthree\n  /bye\nlines<|im_end|>") == 2

        chat.type('"""dropped\n', until="... ")
        chat.type("\x04")
        chat.type(PASTE.format("pasted\rtogether") + "\n")
        assert "user\npasted\ntogether<|im_end|>" in server.model.prompt
        assert "three" in server.model.prompt and "dropped" not in server.model.prompt
        chat.type("\x04", until="")
        assert chat.process.wait(30) == 0


def test_a_reply_that_breaks_off_ends_its_line_before_the_error(capsys):
    def stream(path, body):
        yield {"choices": [{"delta": {"content": "Once upon"}}]}
        raise httpx.RemoteProtocolError("peer closed connection")

    server = ServerApi("http://server.invalid")
    server.stream = stream
    with pytest.raises(ServerError, match="lost the connection"):
        Reply().print_from(server, {})
    assert capsys.readouterr() == ("Once upon", "\n")
