"""A dialect hands the plumbing a writer, which turns a generation's events into JSON."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import orjson
from starlette.responses import Response

from lucebox.chat.events import Event

JsonObject = Mapping[str, object]  # Every TypedDict is one.
# JSON allows these in a string, but clients that read with httpx's `iter_lines` end a line there.
LINE_BREAK_ESCAPES = {"\x85": rb"\u0085", "\u2028": rb"\u2028", "\u2029": rb"\u2029"}


def json_line(frame: JsonObject) -> bytes:
    line = orjson.dumps(frame)
    if not line.isascii():
        for character, escape in LINE_BREAK_ESCAPES.items():
            line = line.replace(character.encode(), escape)
    return line + b"\n"


def json_response(content: JsonObject, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")


class ResponseWriter(ABC):
    """A writer turns one request's events into frames, each the JSON of one event of its stream.

    It gathers the final response as it goes. A request that is not streamed does the same work and
    drops the frames, so the two forms cannot differ. A frame may share objects with the writer's
    state, so it must be encoded before the next one is asked for.
    """

    media_type = "text/event-stream; charset=utf-8"  # of a stream
    names_events = False  # If this is set, a frame's `type` is also sent as the event's name.
    trailer = b""  # These bytes end a stream.

    def start(self) -> Iterable[JsonObject]:
        return ()

    @abstractmethod
    def write(self, choice: int, event: Event) -> Iterable[JsonObject]: ...

    def end(self) -> Iterable[JsonObject]:
        """Returns the frames that follow once every choice has finished."""
        return ()

    @abstractmethod
    def fail(self, error: Exception) -> Iterable[JsonObject]:
        """Returns the frames that report an error after the status has been sent."""

    @abstractmethod
    def final_response(self) -> JsonObject:
        """Returns the body of an unstreamed response, once every choice has finished."""

    def opening(self) -> bytes:
        """Returns the bytes that follow the headers at once."""
        return self.encode(self.start()) or self.keep_alive()

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def encode(self, frames: Iterable[JsonObject]) -> bytes:
        lines = []
        for frame in frames:
            if self.names_events:
                lines.append(f"event: {frame['type']}\n".encode())
            lines.append(b"data: %b\n" % json_line(frame))
        return b"".join(lines)
