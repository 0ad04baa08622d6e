"""32 clients come in bursts to a daemon that has too few pages. SOAK_MINUTES says for how long.

A heavy client joins each burst.
"""

import asyncio
import json
import os
import random
import re
import sys
import time
from collections import Counter
from itertools import cycle
from statistics import quantiles

import httpx
import psutil
import pytest
from heavy_clients import REFUSED, SERVED

from support import traffic
from support.serving import daemon, wait_until

pytestmark = pytest.mark.slow

CLIENTS = 32
BURST_SECONDS = 4
COMMON_SEEDS = 400  # Most requests come from these seeds, so that they repeat.
# Each third has every heavy client. The heap still grows for the first five minutes.
SECONDS = 60 * float(os.getenv("SOAK_MINUTES", "15"))
HEAVY_CLIENTS = REFUSED | SERVED
OPTIONS = ("--quant", "none", "--threads", 1)
SERVE_WITH_FEW_PAGES = """
import lucebox.loader.pools
lucebox.loader.pools.pages_for = lambda context: 1  # Each of 64 sequences gets one page.
from lucebox.cli.main import main
main()
"""
# Resident memory also has what malloc keeps after a heavy client, which would hide a small leak.
LOG_HEAP_IN_USE = """
import ctypes, os, sys, threading, time

class Mallinfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]

def log_heap():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    while True:
        *_, mapped, _, _, in_use, _, _ = mallinfo().counts
        os.write(2, b"heap %d\\n" % (mapped + in_use + 64 * sys.getallocatedblocks()))
        time.sleep(1)

threading.Thread(target=log_heap, daemon=True).start()
"""


class LoadGenerator:
    def __init__(self, server):
        self.server = server
        self.outcomes = Counter()  # The keys are a request's kind and its status.
        self.replies = set()  # Each is a request's seed and its response's fingerprint.
        self.resident_megabytes = []  # There is one reading after each burst.

    async def run(self):
        rng = random.Random(0)
        process = psutil.Process(self.server.process.pid)
        deadline = time.monotonic() + SECONDS
        heavy_clients = cycle(HEAVY_CLIENTS)
        async with httpx.AsyncClient(base_url=self.server.url, timeout=300) as client:
            while time.monotonic() < deadline:
                burst = [self.send(client, random.Random(rng.random())) for _ in range(CLIENTS)]
                burst.append(self.send_heavy(next(heavy_clients)))
                await asyncio.gather(asyncio.sleep(BURST_SECONDS), *burst)
                self.resident_megabytes.append(process.memory_info().rss / 1e6)

    async def send(self, client, rng):
        seed = rng.randrange(COMMON_SEEDS if rng.random() < 0.8 else 1 << 40)
        path, body = traffic.request(seed)
        (kind,) = rng.choices(["valid", "malformed", "disconnects"], weights=[7, 1, 2])
        if kind == "disconnects":
            await self.send_and_disconnect(path, json.dumps(body).encode(), rng)
            self.outcomes[kind, None] += 1
            return
        content = traffic.malformed(body, rng) if kind == "malformed" else json.dumps(body)
        response = await client.post(path, content=content)
        self.outcomes[kind, response.status_code] += 1
        if kind == "valid" and response.is_success:
            self.replies.add((seed, traffic.fingerprint(response.text)))

    async def send_heavy(self, name):
        url = httpx.URL(self.server.url)
        heavy = HEAVY_CLIENTS[name]
        copies = [asyncio.to_thread(heavy.send, (url.host, url.port)) for _ in range(heavy.copies)]
        assert set(await asyncio.gather(*copies)) == {heavy.status}, name

    async def send_and_disconnect(self, path, body, rng):
        """Closes or resets the connection in the middle of the request or of the response."""
        url = httpx.URL(self.server.url)
        _, writer = await asyncio.open_connection(url.host, url.port)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        data = head.encode() + body
        if rng.random() < 0.3:
            data = data[: rng.randrange(len(data))]
        writer.write(data)
        await asyncio.sleep(rng.random() ** 3)  # Most waits are short.
        if rng.random() < 0.5:
            writer.close()
        else:
            writer.transport.abort()


def by_thirds(readings):
    """Returns each third's lower quartile, which is what remains between heavy clients."""
    third = len(readings) // 3
    return [quantiles(readings[i * third : (i + 1) * third])[0] for i in range(3)]


@pytest.fixture
def reference(tiny_model):
    """This daemon has no speculation and no prefix cache, and gets one request at a time."""
    with daemon(tiny_model, *OPTIONS, "--speculation", "off", "--prefix-cache-budget", 0) as server:
        yield server


def test_a_soak_leaks_nothing_and_changes_no_reply(tiny_model, reference):
    command = [sys.executable, "-c", LOG_HEAP_IN_USE + SERVE_WITH_FEW_PAGES]
    with daemon(tiny_model, *OPTIONS, command=command) as server:
        load = LoadGenerator(server)
        asyncio.run(load.run())
        no_pages_in_use = 'lucebox_kv_pages{state="running"} 0.0\n'
        wait_until(lambda: no_pages_in_use in server.http.get("/metrics").text)
        metrics = server.http.get("/metrics").text
        # Only the listener and this test's own connection may be left.
        wait_until(lambda: len(psutil.Process(server.process.pid).net_connections()) <= 2)
        log = server.log()

    resident = by_thirds(load.resident_megabytes)
    heap = by_thirds([int(size) / 1e6 for size in re.findall(r"heap (\d+)", log)])
    print(dict(load.outcomes), f"MB by thirds: resident {resident}, heap {heap}")
    for line in metrics.splitlines():
        if line.startswith("lucebox_tokens_total"):
            print(line)
    preemptions = float(metrics.partition("\nlucebox_preemptions_total ")[2].split()[0])
    print(f"{preemptions:.0f} preemptions; {len(load.replies)} replies to compare")

    assert preemptions > 0
    assert "Traceback" not in log and "failed" not in log
    expected = {("valid", 200), ("malformed", 200), ("malformed", 400), ("disconnects", None)}
    assert set(load.outcomes) == expected
    assert heap[2] < 1.05 * heap[1] and resident[2] < 1.5 * resident[1]
    for seed, fingerprint in sorted(load.replies):
        path, body = traffic.request(seed)
        assert traffic.fingerprint(reference.http.post(path, json=body).text) == fingerprint, seed
