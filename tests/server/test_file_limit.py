"""The real command, with more clients than it may open files."""

import resource
from contextlib import ExitStack
from functools import partial

import psutil

from support.serving import daemon
from support.sockets import connect

HARD_LIMIT = 300


def test_a_client_gets_in_past_more_idle_connections_than_the_file_limit(tiny_model, tmp_path):
    set_limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (100, HARD_LIMIT))
    with (
        daemon(tiny_model, "--kv-cache-dir", tmp_path, preexec_fn=set_limit) as server,
        ExitStack() as stack,
    ):
        process = psutil.Process(server.process.pid)
        assert process.rlimit(resource.RLIMIT_NOFILE) == (HARD_LIMIT, HARD_LIMIT)
        for _ in range(HARD_LIMIT + 16):
            stack.enter_context(connect(server.url))
        assert server.chat("a" * 200, max_tokens=1)["usage"]["completion_tokens"] == 1
        assert process.num_fds() < HARD_LIMIT - 100
        assert server.log().count("which is the limit") == 1 and "Traceback" not in server.log()
