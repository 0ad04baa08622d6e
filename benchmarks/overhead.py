"""Measures what HTTP, templating and parsing cost, beside the engine alone.

python benchmarks/overhead.py HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import asyncio
import http.client
import json
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lucebox
from lucebox.chat.engine import ChatEngine
from lucebox.engine import Program, Row, Sampling, Sequence, pages_for
from lucebox.server.daemon import listen, serve
from lucebox.server.fleet import Fleet, Startup
from lucebox.settings import load_settings

Json = dict[str, Any]

DECODE_TOKENS = 32
FILLER_TOKEN = 1
AGENT_TOKENS = 30_000
AGENT_SAMPLES = 9
TOOL_RESULT_CHARACTERS = 1500
PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOL_DESCRIPTION = "Reads a file from disk. " * 20
TOOLS = [
    {"name": f"tool_{index}", "description": TOOL_DESCRIPTION, "input_schema": PATH_SCHEMA}
    for index in range(20)
]


class TimedResponse(NamedTuple):
    seconds: float
    body: bytes


class ServedDecode(NamedTuple):
    tokens_per_second: float
    prompt_tokens: int


@contextmanager
def serving(chat_engine: ChatEngine) -> Iterator[int]:
    """Serves the model from a thread of this process, and yields the port."""
    listener = listen("127.0.0.1", 0)
    port = listener.getsockname()[1]
    stopping = threading.Event()
    until_stopped = partial(asyncio.to_thread, stopping.wait)

    async def run() -> None:
        settings = chat_engine.settings
        await serve(settings, Startup(Fleet(settings, chat_engine)), listener, until_stopped)

    thread = threading.Thread(target=asyncio.run, args=[run()])
    thread.start()
    try:
        yield port
    finally:
        stopping.set()
        thread.join()


def post(port: int, path: str, body: Json) -> TimedResponse:
    data = json.dumps(body)
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        started_at = time.perf_counter()
        connection.request("POST", path, data)
        response = connection.getresponse()
        content = response.read()
        seconds = time.perf_counter() - started_at
    if response.status != http.HTTPStatus.OK:
        raise RuntimeError(f"{path} answered {response.status}: {content.decode()}")
    return TimedResponse(seconds, content)


def served_decode(port: int) -> ServedDecode:
    """Times a stream that the server scans for tool calls and for a stop string."""
    request = {
        "messages": [{"role": "user", "content": "Tell a story."}],
        "tools": [{"function": {"name": "read"}}],
        "stop": ["THE END"],
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": DECODE_TOKENS + 1,  # The first token comes from the prefill.
        "ignore_eos": True,
        "temperature": 0,
    }
    *_, usage_event, _done = post(port, "/v1/chat/completions", request).body.split(b"data: ")
    usage = json.loads(usage_event)["usage"]
    rate = 1000 * DECODE_TOKENS / usage["timings"]["decode_ms"]
    return ServedDecode(rate, usage["prompt_tokens"])


def bare_decode_rate(program: Program, depth: int) -> float:
    """Steps the program in a plain loop. It overwrites pages, so the prefix cache must be off."""
    length = depth + DECODE_TOKENS
    sequence = Sequence([FILLER_TOKEN] * length, Sampling())
    sequence.pages.extend(range(pages_for(length)))
    started_at = time.perf_counter()
    for position in range(depth, length):
        program.step([Row(FILLER_TOKEN, position, output=True)], [sequence])
    return DECODE_TOKENS / (time.perf_counter() - started_at)


def decode_slowdown(chat_engine: ChatEngine, port: int, pairs: int) -> float:
    """Returns the share of the bare decode rate that is lost through the server."""
    ratios = []
    for _ in range(pairs):
        served = served_decode(port)
        decode = partial(bare_decode_rate, chat_engine.model.program, served.prompt_tokens)
        # Only the engine's thread may step the program.
        bare_rate = chat_engine.instance.engine.tasks.call(decode)
        ratios.append(served.tokens_per_second / bare_rate)
    return 1 - statistics.median(ratios)


def agent_request_seconds(port: int) -> float:
    """Times counting tokens, which runs all that precedes the engine. Each request adds a turn."""
    package = Path(lucebox.__file__).parent
    source = "".join(path.read_text() for path in sorted(package.rglob("*.py")))
    messages: list[Json] = [{"role": "user", "content": "Review this project."}]
    samples: list[float] = []
    while len(samples) < AGENT_SAMPLES:
        turn = len(messages) // 2
        start = turn * TOOL_RESULT_CHARACTERS
        text = source[start : start + TOOL_RESULT_CHARACTERS]
        call = {"type": "tool_use", "id": f"c{turn}", "name": "tool_0", "input": {"path": "a.py"}}
        result = {"type": "tool_result", "tool_use_id": f"c{turn}", "content": text}
        messages.append({"role": "assistant", "content": [call]})
        messages.append({"role": "user", "content": [result]})
        response = post(port, "/v1/messages/count_tokens", {"messages": messages, "tools": TOOLS})
        if json.loads(response.body)["input_tokens"] >= AGENT_TOKENS:
            samples.append(response.seconds)
    return statistics.median(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--pairs", type=int, default=60, help="of a served and a bare decode")
    args = parser.parse_args()
    settings = load_settings(model=args.model, speculation="off", prefix_cache_budget=0)
    with closing(ChatEngine.load(settings)) as chat_engine, serving(chat_engine) as port:
        slowdown = decode_slowdown(chat_engine, port, args.pairs)
        print(f"decoding through the server: {slowdown:.1%} slower", flush=True)
        print(f"a {AGENT_TOKENS}-token request: {1000 * agent_request_seconds(port):.1f} ms")


if __name__ == "__main__":
    main()
