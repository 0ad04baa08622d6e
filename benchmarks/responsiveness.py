"""Measures how a daemon copes with large requests, and how soon it answers small ones under load.

python benchmarks/responsiveness.py URL

Give it a daemon of its own, with a context of 8192 or more. It exits 1 if a median is above 50 ms.
"""

import argparse
import http.client
import json
import re
import statistics
import sys
import time
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import lucebox

Json = dict[str, Any]

LIMIT_MS = 50
COUNT_TOKENS = "/v1/messages/count_tokens"

# An agent's request has this shape at a scale of 1.
AGENT_TURNS = 10
AGENT_TOOLS = 15
TOOL_RESULT_CHARACTERS = 6000
TOOL_RESULT_STRIDE = 2000  # Each result starts this much further into the source.
DESCRIPTION_CHARACTERS = 2000
SCALES = (1, 10)
RUNS_PER_SCALE = 10

LONG_PROMPT_CHARACTERS = 12_000
SHORT_PROMPT_CHARACTERS = 20
SETTLE_SECONDS = 5
PROBE_INTERVAL_SECONDS = 0.05

SOURCE = "".join(file.read_text() for file in sorted(Path(lucebox.__file__).parent.rglob("*.py")))
PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
nonces = count(time.time_ns())


class TimedResponse(NamedTuple):
    ms: float
    text: str


def send(url: str, path: str, body: Json | None = None) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    if body:
        connection.request("POST", path, json.dumps(body))
    else:
        connection.request("GET", path)
    return connection


def timed(url: str, path: str, body: Json | None = None) -> TimedResponse:
    started_at = time.perf_counter()
    with closing(send(url, path, body)) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != http.HTTPStatus.OK:
        raise RuntimeError(f"{path} answered {response.status}: {text}")
    return TimedResponse(1000 * (time.perf_counter() - started_at), text)


def metric(url: str, name: str) -> float:
    match = re.search(rf"(?m)^{re.escape(name)} (\S+)", timed(url, "/metrics").text)
    if not match:
        raise RuntimeError(f"/metrics has no {name}")
    return float(match[1])


def agent_request(scale: int) -> Json:
    """Returns a request with a nonce in every text, so that no cache can help with it."""
    nonce = next(nonces)
    messages: list[Json] = [{"role": "user", "content": f"Task {nonce}"}]
    for turn in range(AGENT_TURNS * scale):
        start = turn * TOOL_RESULT_STRIDE
        text = f"{nonce} {turn}\n{SOURCE[start : start + TOOL_RESULT_CHARACTERS]}"
        call = {"type": "tool_use", "id": f"{turn}", "name": "read_0", "input": {"path": "a.py"}}
        result = {"type": "tool_result", "tool_use_id": f"{turn}", "content": text}
        messages.append({"role": "assistant", "content": [call]})
        messages.append({"role": "user", "content": [result]})
    description = f"{nonce} {SOURCE[:DESCRIPTION_CHARACTERS]}"
    tools = [
        {"name": f"read_{index}", "description": description, "input_schema": PATH_SCHEMA}
        for index in range(AGENT_TOOLS * scale)
    ]
    return {"messages": messages, "tools": tools}


def print_cost_by_size(url: str) -> None:
    timed(url, COUNT_TOKENS, agent_request(1))  # The first request compiles the template.
    for scale in SCALES:
        cpu_before = metric(url, "process_cpu_seconds_total")
        runs = [timed(url, COUNT_TOKENS, agent_request(scale)) for _ in range(RUNS_PER_SCALE)]
        cpu_ms = 1000 * (metric(url, "process_cpu_seconds_total") - cpu_before) / len(runs)
        tokens = json.loads(runs[0].text)["input_tokens"]
        ms = statistics.median(run.ms for run in runs)
        megabytes = metric(url, "process_resident_memory_bytes") / 1e6
        print(
            f"x{scale:<3}{tokens:7} tokens {ms:6.0f} ms {cpu_ms:6.0f} ms of CPU {megabytes:6.0f} MB"
        )


def start_stream(url: str, prompt_characters: int) -> http.client.HTTPResponse:
    text = f"{next(nonces)} {SOURCE[:prompt_characters]}"
    body = {"messages": [{"role": "user", "content": text}], "stream": True, "ignore_eos": True}
    return send(url, "/v1/messages", body).getresponse()


def median_latency_ms(url: str, path: str, body: Json | None, probes: int) -> float:
    latencies = []
    for _ in range(probes):
        time.sleep(PROBE_INTERVAL_SECONDS)
        latencies.append(timed(url, path, body).ms)
    median = statistics.median(latencies)
    print(f"{path:28} median {median:5.1f} ms, worst {max(latencies):5.1f} ms")
    return median


def latencies_under_load(url: str, clients: int, probes: int) -> list[float]:
    """Returns each route's median. Half of the clients bring long prompts, and half short ones."""
    with ExitStack() as streams:
        for client in range(clients):
            characters = LONG_PROMPT_CHARACTERS if client % 2 else SHORT_PROMPT_CHARACTERS
            streams.enter_context(start_stream(url, characters))
        time.sleep(SETTLE_SECONDS)
        # An agent has the same history counted again and again, so this one is counted once first.
        history = agent_request(1)
        timed(url, COUNT_TOKENS, history)
        routes = {"/health": None, "/props": None, COUNT_TOKENS: history}
        medians = [median_latency_ms(url, path, body, probes) for path, body in routes.items()]
        running = metric(url, 'lucebox_generations{state="running"}')
        waiting = metric(url, 'lucebox_generations{state="waiting"}')
    print(f"with {running:.0f} generations running and {waiting:.0f} waiting")
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8080")
    parser.add_argument("--clients", type=int, default=128, help="streams that load the daemon")
    parser.add_argument("--probes", type=int, default=100, help="timed requests to each route")
    args = parser.parse_args()
    print_cost_by_size(args.url)
    if max(latencies_under_load(args.url, args.clients, args.probes)) > LIMIT_MS:
        sys.exit(f"a median is above {LIMIT_MS} ms")


if __name__ == "__main__":
    main()
