"""Times embedding and reranking through the daemon, in turns with sentence-transformers.

    python benchmarks/embeddings.py --torch PYTHON [MODEL...]

PYTHON has sentence-transformers, which runs transformers on batches that it sorts by length. It
gets its best batch size, and as many threads as the daemon. The passages are paragraphs of the
docs. The daemon's time includes HTTP, and both include tokenising.
"""

import argparse
import base64
import json
import os
import statistics
import time
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from peer_process import AskPeer, peer_process

from lucebox import machine
from lucebox.host.trial import fresh_daemon
from lucebox.loader.find import find_model
from lucebox.settings import load_settings

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
QUERY = "How is memory shared among the requests?"
BATCH_SIZES = (4, 8, 16, 32, 64)
MIN_WORDS = 20
MAX_WORDS = 100
TOP = 10
TIMEOUT_SECONDS = 600


def passages(count: int) -> list[str]:
    files = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    paragraphs = [text.split() for file in files for text in file.read_text().split("\n\n")]
    prose = [words for words in paragraphs if len(words) >= MIN_WORDS and words[0].isalpha()]
    return [" ".join(words[:MAX_WORDS]) for words in prose[:count]]


class Daemon:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http
        self.tokens = 0
        self.is_reranker = http.get("/v1/models").json()["data"][0]["abilities"] == ["rerank"]

    def run(self, texts: list[str]) -> tuple[float, np.ndarray]:
        began = time.perf_counter()
        if self.is_reranker:
            results = self._post("/v1/rerank", query=QUERY, documents=texts)["results"]
            by_index = sorted(results, key=lambda result: result["index"])
            values = [result["relevance_score"] for result in by_index]
        else:
            data = self._post("/v1/embeddings", input=texts, encoding_format="base64")["data"]
            values = [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in data]
        return time.perf_counter() - began, np.array(values)

    def _post(self, path: str, **body: object) -> Any:
        response = self._http.post(path, json=body | {"truncate": True}).raise_for_status().json()
        self.tokens = response["usage"]["total_tokens"]
        return response


class Peer:
    def __init__(self, ask: AskPeer) -> None:
        self._ask = ask

    def run(self, texts: list[str], batch_size: int) -> tuple[float, np.ndarray]:
        answer = self._ask(query=QUERY, texts=texts, batch_size=batch_size)
        return answer["seconds"], np.array(answer["values"])


def agreement(ours: np.ndarray, theirs: np.ndarray) -> dict[str, object]:
    """The first vector is taken as a query for the others."""
    figures: dict[str, object] = {}
    if ours.ndim == 2:
        ours, theirs = (each / np.linalg.norm(each, axis=1)[:, None] for each in (ours, theirs))
        figures["least_cosine"] = (ours * theirs).sum(1).min()
        ours, theirs = (each[1:] @ each[0] for each in (ours, theirs))
    gaps = theirs[:, None] - theirs
    is_swapped = (ours[:, None] - ours) * gaps < 0
    return figures | {
        "largest_score_error": np.abs(ours - theirs).max(),
        f"same_top_{TOP}": bool((np.argsort(-ours)[:TOP] == np.argsort(-theirs)[:TOP]).all()),
        "swapped_pairs": is_swapped.mean(),
        "widest_swapped_gap": np.abs(gaps[is_swapped]).max(initial=0),
    }


def compare(daemon: Daemon, peer: Peer, texts: list[str], turns: int) -> dict[str, object]:
    daemon.run(texts[:TOP])
    peer.run(texts[:TOP], TOP)
    batch_size = min(BATCH_SIZES, key=lambda size: peer.run(texts, size)[0])
    rates: dict[str, list[float]] = {"lucebox": [], "transformers": []}
    for _ in range(turns):
        seconds, ours = daemon.run(texts)
        rates["lucebox"].append(len(texts) / seconds)
        seconds, theirs = peer.run(texts, batch_size)
        rates["transformers"].append(len(texts) / seconds)
    medians = {name: statistics.median(rates[name]) for name in rates}
    return {
        "passages": len(texts),
        "tokens": daemon.tokens,
        "batch_size": batch_size,
        "passages_per_second": medians,
        "ratio": medians["lucebox"] / medians["transformers"],
        **agreement(ours, theirs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--torch", required=True, metavar="PYTHON")
    parser.add_argument("--passages", type=int, default=256)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--threads", type=int, default=machine.usable_cores())
    parser.add_argument("--quant", default="auto")
    parser.add_argument("--chunk", type=int, default=load_settings().chunk)
    args = parser.parse_args()
    texts = [QUERY, *passages(args.passages - 1)]
    flags = {"device": "cpu", "threads": args.threads, "quant": args.quant, "chunk": args.chunk}
    for model in args.models:
        os.environ["LUCEBOX_MODEL"] = model
        settings = load_settings()
        with (
            fresh_daemon(settings, flags, TIMEOUT_SECONDS) as client,
            httpx.Client(base_url=client.url, timeout=TIMEOUT_SECONDS) as http,
        ):
            daemon = Daemon(http)
            path = find_model(settings).path
            task = "rerank" if daemon.is_reranker else "embed"
            with peer_process(args.torch, "embeddings_peer.py", path, args.threads, task) as ask:
                print(json.dumps({"model": model} | compare(daemon, Peer(ask), texts, args.turns)))


if __name__ == "__main__":
    main()
