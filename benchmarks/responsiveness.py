"""How a daemon copes with large requests, and how quickly it answers small ones under load.

python benchmarks/responsiveness.py URL

Give it a daemon of its own, with a context of 8192 or more. It exits 1 if a median is above 50 ms.
"""

import http.client
import json
import re
import statistics
import sys
import time
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import lucebox

LIMIT_MS, PROBES, CLIENTS = 50, 100, 128
COUNT = "/v1/messages/count_tokens"
SOURCE = "".join(file.read_text() for file in sorted(Path(lucebox.__file__).parent.rglob("*.py")))
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
stamps = count(time.time_ns())


def send(path: str, body: dict | None = None) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(urlsplit(sys.argv[1]).netloc)
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
    return connection


def timed(path: str, body: dict | None = None) -> tuple[float, str]:
    began = time.perf_counter()
    response = send(path, body).getresponse()
    reply = response.read().decode()
    assert response.status == 200, reply
    return 1000 * (time.perf_counter() - began), reply


def agent_request(scale: int) -> dict:
    """At 1, what an agent sends after ten calls. No two share any text that could be cached."""
    stamp = next(stamps)
    messages = [{"role": "user", "content": f"Task {stamp}"}]
    for turn in range(10 * scale):
        call = {"type": "tool_use", "id": f"{turn}", "name": "read_0", "input": {"path": "a.py"}}
        text = f"{stamp} {turn}\n{SOURCE[turn * 2000 :][:6000]}"
        result = {"type": "tool_result", "tool_use_id": f"{turn}", "content": text}
        messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
    tools = [
        {"name": f"read_{i}", "description": f"{stamp} {SOURCE[:2000]}", "input_schema": PATH}
        for i in range(15 * scale)
    ]
    return {"messages": messages, "tools": tools}


def metric(name: str) -> float:
    return float(re.search(rf"(?m)^{name} (\S+)", timed("/metrics")[1])[1])


def growth() -> None:
    timed(COUNT, agent_request(1))
    for scale in (1, 10):
        cpu = metric("process_cpu_seconds_total")
        runs = [timed(COUNT, agent_request(scale)) for _ in range(10)]
        cpu = 1000 * (metric("process_cpu_seconds_total") - cpu) / len(runs)
        tokens, ms = json.loads(runs[0][1])["input_tokens"], statistics.median(r[0] for r in runs)
        memory = metric("process_resident_memory_bytes") / 1e6
        print(f"x{scale:<3}{tokens:7} tokens {ms:6.0f} ms {cpu:6.0f} ms of CPU {memory:6.0f} MB")


def latencies() -> bool:
    """Half of the clients bring long prompts, and half want long replies."""
    streams = []
    for client in range(CLIENTS):
        text = f"{next(stamps)} {SOURCE[: 12000 if client % 2 else 20]}"
        body = {"messages": [{"role": "user", "content": text}], "stream": True, "ignore_eos": True}
        streams.append(send("/v1/messages", body).getresponse())
    time.sleep(5)
    known = agent_request(1)
    timed(COUNT, known)  # an agent's history is counted again and again
    medians = []
    for path, body in (("/health", None), ("/props", None), (COUNT, known)):
        times = sorted(time.sleep(0.05) or timed(path, body)[0] for _ in range(PROBES))
        medians.append(statistics.median(times))
        print(f"{path:28} median {medians[-1]:5.1f} ms, worst {times[-1]:5.1f} ms")
    load = (metric(f'lucebox_generations{{state="{state}"}}') for state in ("running", "waiting"))
    print("with {:.0f} generations running and {:.0f} waiting".format(*load))
    return max(medians) <= LIMIT_MS


if __name__ == "__main__":
    growth()
    sys.exit(not latencies())
