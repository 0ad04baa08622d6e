"""Starts the workers in which llguidance runs, and calls them.

A fork server loads llguidance and indexes a vocabulary once, so a worker starts in milliseconds.
Each of these processes exits when the daemon's end of its socket is closed.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lucebox.chat.grammar.protocol import Budget, Call, Channel, Encode, Result, Vocabulary
from lucebox.errors import EngineError, RequestError
from lucebox.timeshare import stand_aside

# Nearly every grammar compiles within the quick budget, and so waits for no slow one.
QUICK = Budget(cpu_seconds=0.3, memory_bytes=384 << 20)
FULL = Budget(cpu_seconds=5, memory_bytes=768 << 20, niceness=10)
MAX_QUICK_CALLS = 4
MAX_FULL_CALLS = 3
MAX_JAMMED_CALLERS = 32
MAX_SESSION_SECONDS = 60
POLL_MILLISECONDS = 20

Encoder = Callable[[str], list[int]]


class WorkerDiedError(Exception):
    """A worker has crashed, or has overrun its budget."""

    def __str__(self) -> str:
        return "its process has died"


class Worker:
    """One thread at a time may call a worker. Its process exits once nothing refers to it."""

    def __init__(self, channel: Channel, encode: Encoder) -> None:
        self._channel = channel
        self._encode = encode
        weakref.finalize(self, channel.socket.close)
        self._pid = 0  # It is the worker's first message.
        self._pid = self._receive()

    @property
    def is_ready(self) -> bool:
        """Whether it is alive, and has sent nothing that is still unread."""
        return not self._channel.poll()

    def call(self, call: Call) -> Result:
        self._send(call)
        while isinstance(message := self._receive(), Encode):
            self._send(self._encode(message.text))
        result: Result = message
        return result

    def _send(self, message: object) -> None:
        try:
            self._channel.send(message)
        except OSError:
            raise WorkerDiedError from None

    def _receive(self) -> Any:
        try:
            self._wait()
            return self._channel.receive()
        except (EOFError, OSError):
            raise WorkerDiedError from None

    def _wait(self) -> None:
        try:
            while not self._channel.poll(POLL_MILLISECONDS):
                stand_aside()
        except BaseException:
            # Nobody wants the result. The socket was open just now, so the pid is still its own.
            if self._pid:
                with suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)
            raise


class ForkServer:
    """Its process starts when the first worker is needed, and again if it has died."""

    def __init__(
        self,
        vocabulary: Callable[[], Vocabulary | None] = lambda: None,
        encode: Encoder = lambda text: list(text.encode()),
    ) -> None:
        """Without a vocabulary, its workers have the made-up one for trials."""
        self._vocabulary = vocabulary
        self._encode = encode
        self._process: _ServerProcess | None = None
        self._lock = threading.Lock()

    def fork(self) -> Worker:
        stand_aside()
        try:
            process = self._running()
            with suppress(WorkerDiedError, ConnectionError):
                return Worker(process.fork(), self._encode)
            return Worker(self._running(dead=process).fork(), self._encode)
        except (WorkerDiedError, OSError) as error:
            cause = error if isinstance(error, OSError) else "it exited at once"
            raise EngineError(f"the process for grammars cannot be started: {cause}") from None

    def _running(self, dead: "_ServerProcess | None" = None) -> "_ServerProcess":
        with self._lock:
            if not self._process or self._process is dead:
                self._process = _ServerProcess(self._vocabulary())
            return self._process


class _ServerProcess:
    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._socket, theirs = socket.socketpair()
        # Further arenas of malloc would only use up the workers' address space.
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "MALLOC_ARENA_MAX": "1"}
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lucebox.chat.grammar.worker"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | environment,
                process_group=0,  # Ctrl-C is for the daemon alone.
            )
        weakref.finalize(self, _stop, process, self._socket)
        Channel(self._socket).send(vocabulary)

    def fork(self) -> Channel:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
        return Channel(ours)


def _stop(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


class Session:
    """Runs the calls that prepare one grammar, in a worker that is replaced whenever it dies."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._worker: Worker | None = None
        self._cpu_seconds = 0.0

    @property
    def worker(self) -> Worker:
        self._worker = self._worker or self._server.fork()
        return self._worker

    def run(self, method: str, *arguments: object) -> Any:
        """Raises WorkerDiedError if the call crashes, or overruns even the full budget."""
        if self._cpu_seconds > MAX_SESSION_SECONDS:
            raise RequestError(f"the schemas take over {MAX_SESSION_SECONDS} s of CPU to compile")
        if self._cpu_seconds < QUICK.cpu_seconds:
            with suppress(WorkerDiedError), _quick_turns.take():
                return self._run(Call(method, arguments, QUICK))
        with _full_turns.take():
            return self._run(Call(method, arguments, FULL))

    def _run(self, call: Call) -> Any:
        try:
            result = self.worker.call(call)
        except WorkerDiedError:
            self._worker = None
            self._cpu_seconds += call.budget.cpu_seconds
            raise
        self._cpu_seconds += result.cpu_seconds
        return result.value


class _Turns:
    """Lets so many calls run at a time. A caller that waits keeps its request's thread."""

    def __init__(self, count: int) -> None:
        self.callers: set[int] = set()  # These threads have a turn, or wait for one.
        self._free = threading.Semaphore(count)

    @contextmanager
    def take(self) -> Iterator[None]:
        stand_aside()
        with ExitStack() as held:
            self.callers.add(threading.get_ident())
            held.callback(self.callers.remove, threading.get_ident())
            while not self._free.acquire(timeout=POLL_MILLISECONDS / 1000):
                stand_aside()
                _refuse_if_jammed()
            held.callback(self._free.release)
            yield


_quick_turns = _Turns(MAX_QUICK_CALLS)
_full_turns = _Turns(MAX_FULL_CALLS)


def _refuse_if_jammed() -> None:
    """A queue of quick calls alone may be of any length, since it soon clears."""
    slow = len(_full_turns.callers)
    if slow > MAX_FULL_CALLS and slow + len(_quick_turns.callers) > MAX_JAMMED_CALLERS:
        raise RequestError("too many slow schemas are being compiled", status=503)
