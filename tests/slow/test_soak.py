"""32 clients come in bursts to a daemon that has too few pages. SOAK_MINUTES says for how long."""

import asyncio
import json
import os
import random
import sys
import time
from collections import Counter
from statistics import median

import httpx
import psutil
import pytest

from support import traffic
from support.serving import daemon, wait_until

pytestmark = pytest.mark.slow

CLIENTS, BURST_SECONDS, USUAL_REQUESTS = 32, 4, 400
SECONDS = 60 * float(os.getenv("SOAK_MINUTES", "2"))
OPTIONS = "--quant", "none", "--threads", 1
CRAMPED = """
import lucebox.loader.plan
lucebox.loader.plan.pages_for = lambda context: 1  # a page for each of 64 sequences
from lucebox.cli.main import main
main()
"""


class Crowd:
    def __init__(self, server):
        self.server = server
        self.outcomes, self.replies, self.memory = Counter(), set(), []

    async def run(self):
        dice, end = random.Random(0), time.monotonic() + SECONDS
        async with httpx.AsyncClient(base_url=self.server.url, timeout=300) as self.http:
            while time.monotonic() < end:
                visits = (self.visit(random.Random(dice.random())) for _ in range(CLIENTS))
                await asyncio.gather(asyncio.sleep(BURST_SECONDS), *visits)
                self.memory.append(psutil.Process(self.server.process.pid).memory_info().rss / 1e6)

    async def visit(self, dice):
        number = dice.randrange(USUAL_REQUESTS if dice.random() < 0.8 else 1 << 40)
        path, body = traffic.request(number)
        kind = dice.choices(["sound", "malformed", "leaves"], [7, 1, 2])[0]
        if kind == "leaves":
            await self.leave(path, json.dumps(body).encode(), dice)
            self.outcomes[kind, None] += 1
            return
        content = traffic.malformed(body, dice) if kind == "malformed" else json.dumps(body)
        response = await self.http.post(path, content=content)
        self.outcomes[kind, response.status_code] += 1
        if kind == "sound" and response.is_success:
            self.replies.add((number, traffic.essence(response.text)))

    async def leave(self, path, data, dice):
        """In the middle of the request or of the reply, politely or not."""
        url = httpx.URL(self.server.url)
        _, writer = await asyncio.open_connection(url.host, url.port)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        data = head.encode() + data
        writer.write(data[: dice.randrange(len(data))] if dice.random() < 0.3 else data)
        await asyncio.sleep(dice.random() ** 3)
        writer.close() if dice.random() < 0.5 else writer.transport.abort()


@pytest.fixture
def plain(tiny_model):
    with daemon(tiny_model, *OPTIONS, "--speculation", "off", "--prefix-cache-budget", 0) as server:
        yield server


def test_a_soak(tiny_model, plain):
    with daemon(tiny_model, *OPTIONS, command=[sys.executable, "-c", CRAMPED]) as server:
        asyncio.run((crowd := Crowd(server)).run())
        idle = 'lucebox_kv_pages{state="running"} 0.0\n'
        metrics = wait_until(lambda: idle in (text := server.http.get("/metrics").text) and text)
        wait_until(lambda: len(psutil.Process(server.process.pid).net_connections()) <= 2)
        log = server.log()
    third = len(crowd.memory) // 3
    memory = [median(crowd.memory[i * third :][:third]) for i in range(3)]
    print(dict(crowd.outcomes), f"MB by thirds: {memory}")
    print(
        *(line for line in metrics.splitlines() if line.startswith("lucebox_tokens_total")),
        sep="\n",
    )
    preemptions = float(metrics.partition("\nlucebox_preemptions_total ")[2].split()[0])
    print(f"{preemptions:.0f} preemptions; {len(crowd.replies)} replies to compare")

    assert preemptions and "Traceback" not in log and "failed" not in log
    allowed = {("sound", 200), ("malformed", 200), ("malformed", 400), ("leaves", None)}
    assert set(crowd.outcomes) == allowed
    assert memory[2] < 1.05 * memory[1]
    for number, essence in sorted(crowd.replies):
        path, body = traffic.request(number)
        assert traffic.essence(plain.http.post(path, json=body).text) == essence, number
