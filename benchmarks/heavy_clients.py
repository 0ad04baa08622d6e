"""What heavy and clumsy clients send. The admission benchmark and the soak both use it."""

import gzip
import http.client
import json
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache
from itertools import count
from typing import Any, NamedTuple

Json = dict[str, Any]
Address = tuple[str, int]

CHAT = "/v1/chat/completions"
PROSE = "The tide came in over the flats, and the boats swung round at their moorings. "
JAPANESE = "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。"
HTML = "<li><a href='/tides'>Tides</a></li>\n"
LONGEST_TEXT = 7_900_000
LEAVE_AFTER_SECONDS = 0.2
HOLD_SECONDS = 1.0

nonces = count()


class HeavyClient(NamedTuple):
    send: Callable[[Address], int | None]  # It returns a status, or None if it left without one.
    status: int | None
    copies: int = 1  # This many send at once.


def text(unit: str, length: int) -> str:
    return (unit * (length // len(unit) + 1))[:length]


def chat(content: Any = "Hi", **fields: Any) -> bytes:
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 24} | fields
    return json.dumps(body, ensure_ascii=False).encode()


def with_schema(schema: Json) -> bytes:
    """Each schema is new to the daemon, so that no cache helps."""
    schema = schema | {"maxProperties": 1000 + next(nonces)}
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def object_of(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def chain_of_definitions(length: int) -> Json:
    links = {f"d{i}": object_of({"next": {"$ref": f"#/$defs/d{i + 1}"}}) for i in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def repeated(item: bytes, times: int) -> bytes:
    return b'{"messages": [%b]}' % b",".join([item] * times)


def call_with_arguments(arguments: str) -> bytes:
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    return chat(messages=[{"role": "assistant", "tool_calls": [call]}])


def posts(
    body: Callable[[], bytes], path: str = CHAT, encoding: str = "identity"
) -> Callable[[Address], int]:
    def send(address: Address) -> int:
        with closing(http.client.HTTPConnection(*address)) as connection:
            connection.request("POST", path, body(), {"content-encoding": encoding})
            response = connection.getresponse()
            response.read()
            return response.status

    return send


def leaves(
    body: Callable[[], bytes], seconds: float, path: str = CHAT
) -> Callable[[Address], None]:
    def send(address: Address) -> None:
        with closing(http.client.HTTPConnection(*address)) as connection:
            connection.request("POST", path, body())
            time.sleep(seconds)

    return send


def idle_connections(address: Address) -> None:
    with ExitStack() as connections:
        for _ in range(1040):
            connections.enter_context(socket.create_connection(address))
        time.sleep(HOLD_SECONDS)


japanese = cache(lambda: chat(text(JAPANESE, LONGEST_TEXT)))
paste = cache(lambda: chat(text(PROSE, 1 << 20)))
many_choices = cache(lambda: chat(n=64, ignore_eos=True, temperature=1, max_tokens=None))
COUNT_TOKENS = "/v1/messages/count_tokens"
WORDS_PATTERN = {"type": "string", "pattern": r"^(\w{1,20}\s?){1,50}$"}

# These are refused before the model sees them.
REFUSED = {
    "7.9M Japanese characters": HeavyClient(posts(japanese), 400),
    "three of those at once": HeavyClient(posts(japanese), 400, copies=3),
    "7.9M characters of HTML and an emoji": HeavyClient(
        posts(cache(lambda: chat("🌊" + text(HTML, LONGEST_TEXT)))), 400
    ),
    "60 MB of text and an emoji": HeavyClient(
        posts(cache(lambda: chat("🌊" + text(PROSE, 60_000_000)))), 413
    ),
    "twelve 1 MB pastes that leave": HeavyClient(leaves(paste, LEAVE_AFTER_SECONDS), None, 12),
    "900,000 invalid messages": HeavyClient(posts(cache(lambda: repeated(b"{}", 900_000))), 413),
    "900,000 invalid parts": HeavyClient(posts(cache(lambda: chat([1] * 900_000))), 400),
    "six bodies of 290,000 empty blocks": HeavyClient(
        posts(cache(lambda: chat([{}] * 290_000)), "/v1/messages"), 413, copies=6
    ),
    "7.8M characters that have no token": HeavyClient(
        posts(cache(lambda: chat("\x04" * 7_800_000 + text(PROSE, 100_000)))), 400
    ),
    "60 MB of {}": HeavyClient(posts(cache(lambda: repeated(b"{}", 20_000_000))), 413),
    "7 MB of {} in a call's arguments": HeavyClient(
        posts(cache(lambda: call_with_arguments(repeated(b"{}", 2_400_000).decode()))), 413
    ),
    "gzip that inflates to 200 MB": HeavyClient(
        posts(cache(lambda: gzip.compress(b" " * 200_000_000)), encoding="gzip"), 413
    ),
}
SERVED = {
    "counting 1 MB pastes, twelve at once": HeavyClient(
        posts(lambda: chat(f"{next(nonces)} {text(PROSE, 1 << 20)}"), COUNT_TOKENS), 200, 12
    ),
    "n: 64 with ignore_eos": HeavyClient(leaves(many_choices, 3 * HOLD_SECONDS), None),
    "a chain of 1000 $defs": HeavyClient(
        posts(lambda: with_schema(chain_of_definitions(1000))), 200
    ),
    "300,000-character descriptions": HeavyClient(
        posts(lambda: with_schema({"description": f"{next(nonces)} {text(PROSE, 300_000)}"})), 200
    ),
    "a pattern of nested repetitions": HeavyClient(
        posts(lambda: with_schema(object_of({"words": WORDS_PATTERN}))), 200
    ),
    "520 optional properties": HeavyClient(
        posts(lambda: with_schema({"properties": {f"p{i}": {} for i in range(520)}})), 200
    ),
    "a schema that refers to itself": HeavyClient(posts(lambda: with_schema({"$ref": "#"})), 200),
    "1040 idle connections": HeavyClient(idle_connections, None),
}
