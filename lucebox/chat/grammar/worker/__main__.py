"""The fork server. For each socket that comes on its standard input, it forks a worker."""

import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from lucebox.chat.grammar.protocol import Budget, Call, Channel, Encode, Result
from lucebox.chat.grammar.worker.index import Index
from lucebox.chat.grammar.worker.service import Service
from lucebox.chat.grammar.worker.trial import trial_vocabulary

STACK_BYTES = 48 << 20  # llguidance recurses through references. This is enough for thousands.
MAX_ENCODED_TEXTS = 256


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A daemon that is stopping still needs masks.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the workers.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # This ends a worker, even in native code.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # These go before the daemon does.
    threading.stack_size(STACK_BYTES)

    control = socket.socket(fileno=0)
    vocabulary = Channel(control).receive()
    index = Index(vocabulary or trial_vocabulary())
    Service(index).compile("start: %json {}")  # Each worker would repeat what a first call sets up.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                control.close()
                channel = Channel(connection)
                if vocabulary:
                    index.encode = lru_cache(MAX_ENCODED_TEXTS)(partial(_ask_for_tokens, channel))
                _in_thread(partial(_serve, channel, Service(index)))
                os._exit(0)


def _serve(channel: Channel, service: Service) -> None:
    channel.send(os.getpid())
    while True:
        call: Call = channel.receive()
        if call.budget.niceness:
            # Niceness cannot be undone, but it belongs to a thread.
            _in_thread(partial(_answer, channel, service, call))
        else:
            _answer(channel, service, call)


def _answer(channel: Channel, service: Service, call: Call) -> None:
    _impose(call.budget)
    start = time.thread_time()
    value = getattr(service, call.method)(*call.arguments)
    channel.send(Result(value, time.thread_time() - start))


def _impose(budget: Budget) -> None:
    os.nice(budget.niceness)
    signal.setitimer(signal.ITIMER_PROF, budget.cpu_seconds)
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    soft = budget.memory_bytes if hard == resource.RLIM_INFINITY else min(budget.memory_bytes, hard)
    resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _ask_for_tokens(channel: Channel, text: str) -> list[int]:
    channel.send(Encode(text))
    tokens: list[int] = channel.receive()
    return tokens


def _in_thread(work: Callable[[], None]) -> None:
    """Runs work on a large stack. Any error ends the worker, as does the end of its socket."""

    def run() -> None:
        try:
            work()
        except BaseException:
            os._exit(1)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()


if __name__ == "__main__":
    main()
