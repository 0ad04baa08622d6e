"""The messages between the daemon and a worker. Both import this, so it imports little."""

import pickle
import select
import socket
from enum import Enum, auto
from typing import Any, NamedTuple

# A grammar that starts with this comment and a number has no longer numbers than that.
DIGITS_COMMENT = "// digits: "
LENGTH_BYTES = 4


class Channel:
    """Carries messages over a socket. One is sent for most tokens, so it does little else."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        self.socket.sendall(len(data).to_bytes(LENGTH_BYTES) + data)

    def receive(self) -> Any:
        """Raises EOFError if the other process has closed its end, or has died."""
        return pickle.loads(self._read(int.from_bytes(self._read(LENGTH_BYTES))))

    def poll(self, milliseconds: int = 0) -> bool:
        """Returns whether `receive` would return or raise at once."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(milliseconds))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            piece = self.socket.recv(size - len(data), socket.MSG_WAITALL)
            if not piece:
                raise EOFError
            data += piece
        return data


class Vocabulary(NamedTuple):
    tokens: list[bytes]
    special_tokens: list[int]  # No text in a grammar matches these.
    end_tokens: list[int]


class Budget(NamedTuple):
    """A worker dies if one call takes more than this."""

    cpu_seconds: float
    memory_bytes: int  # This is address space, of which Python and the stacks take about 150 MB.
    niceness: int = 0


class Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    budget: Budget


class Result(NamedTuple):
    value: Any
    cpu_seconds: float


class Encode(NamedTuple):
    """During a call, a worker asks for the tokens of the text that its grammar forces."""

    text: str


class Outcome(Enum):
    PASSED = auto()
    REFUSED = auto()  # It does not compile.
    DEAD_END = auto()  # Some text that it allows can neither go on nor end.
    TOO_COMPLEX = auto()


class Verdict(NamedTuple):
    """This is what the trial of a grammar showed."""

    outcome: Outcome
    reason: str = ""
    skipped_keywords: frozenset[str] = frozenset()  # llguidance does not implement these.


class NextTokens(NamedTuple):
    mask: bytes
    forced: list[int]
    failure: str = ""
