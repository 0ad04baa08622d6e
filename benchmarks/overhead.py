"""What HTTP, templating and parsing cost beside the engine.

python benchmarks/overhead.py HuggingFaceTB/SmolLM2-360M-Instruct
"""

import asyncio
import http.client
import json
import statistics
import sys
import threading
import time
from pathlib import Path

import lucebox
from lucebox.chat.engine import ChatEngine
from lucebox.engine import Row, Sampling, Sequence, pages_for
from lucebox.server.daemon import listen, serve
from lucebox.server.holder import ModelHolder
from lucebox.settings import load_settings

TOKENS, PAIRS, AGENT_TOKENS = 32, 60, 30_000
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {"name": f"tool_{i}", "description": "Reads a file from disk. " * 20, "input_schema": PATH}
    for i in range(20)
]


def post(port: int, path: str, body: dict) -> tuple[float, bytes]:
    data, connection = json.dumps(body), http.client.HTTPConnection("127.0.0.1", port)
    began = time.perf_counter()
    connection.request("POST", path, data)
    reply = connection.getresponse().read()
    return time.perf_counter() - began, reply


def served_rate(port: int) -> tuple[float, int]:
    """Of a stream that is scanned for calls and stop strings, and the length of its prompt."""
    request = {
        "messages": [{"role": "user", "content": "Tell a story."}],
        "tools": [{"function": {"name": "read"}}],
        "stop": ["THE END"],
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": TOKENS + 1,
        "ignore_eos": True,
        "temperature": 0,
    }
    frames = post(port, "/v1/chat/completions", request)[1].split(b"data: ")
    usage = json.loads(frames[-2])["usage"]
    return TOKENS / usage["timings"]["decode_ms"] * 1000, usage["prompt_tokens"]


def bare_rate(chat_engine: ChatEngine, depth: int) -> float:
    sequence = Sequence([1] * (depth + TOKENS), Sampling())
    sequence.pages.extend(range(pages_for(depth + TOKENS)))
    began = time.perf_counter()
    for position in range(depth, depth + TOKENS):
        chat_engine.model.program.step([Row(1, position, output=True)], [sequence])
    return TOKENS / (time.perf_counter() - began)


def agent_seconds(port: int) -> list[float]:
    """Counting tokens runs all that comes before the engine. Each request adds a turn."""
    source = "".join(path.read_text() for path in Path(lucebox.__file__).parent.rglob("*.py"))
    messages: list[dict] = [{"role": "user", "content": "Review this project."}]
    seconds: list[float] = []
    while len(seconds) < 9:
        turn = len(messages) // 2
        call = {"type": "tool_use", "id": f"c{turn}", "name": "tool_0", "input": {"path": "a.py"}}
        text = source[turn * 1500 :][:1500]
        result = {"type": "tool_result", "tool_use_id": f"c{turn}", "content": text}
        messages += {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}
        request = {"messages": messages, "tools": TOOLS}
        taken, reply = post(port, "/v1/messages/count_tokens", request)
        if json.loads(reply)["input_tokens"] >= AGENT_TOKENS:
            seconds.append(taken)
    return seconds


def main() -> None:
    settings = load_settings(model=sys.argv[1], speculation="off", prefix_cache_budget=0)
    chat_engine = ChatEngine.load(settings)
    listener = listen("127.0.0.1", 0)
    port = listener.getsockname()[1]
    serving = serve(settings, ModelHolder(chat_engine), listener, lambda: asyncio.Event().wait())
    threading.Thread(target=asyncio.run, args=[serving], daemon=True).start()

    ratios = []
    for _ in range(PAIRS):
        served, depth = served_rate(port)
        ratios.append(served / bare_rate(chat_engine, depth))
    print(f"decoding through the server: {100 * (1 - statistics.median(ratios)):.1f}% slower")
    print(f"a {AGENT_TOKENS}-token request: {1000 * statistics.median(agent_seconds(port)):.1f} ms")


if __name__ == "__main__":
    main()
