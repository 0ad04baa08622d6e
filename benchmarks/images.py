"""Times the first token for a new picture through the daemon, in turns with transformers.

    python benchmarks/images.py --torch PYTHON [MODEL...]

PYTHON has transformers, which gets the faster of two float types, and as many threads as the
daemon. Both times include decoding and resizing the picture, and not loading the weights. Each
picture is a page of text on noise, so that no two of its tiles are the same.
"""

import argparse
import base64
import json
import os
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import count, pairwise
from typing import Any

import numpy as np
from peer_process import AskPeer, peer_process
from PIL import Image, ImageDraw

from lucebox import machine
from lucebox.bench.client import Client
from lucebox.host.trial import fresh_daemon
from lucebox.loader.find import find_model
from lucebox.settings import load_settings

Json = dict[str, Any]

MODELS = ["HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"]
WIDTH = 512
HEIGHT = 384
DTYPES = ("float32", "bfloat16")
QUESTION = "What word is written in the image?"
FOLLOW_UP = "And which colour does that word have?"
REPLY_TOKENS = 8
STREAM_TOKENS = 4000
TIMEOUT_SECONDS = 600
seeds = count()


def with_new_picture() -> list[Json]:
    noise = np.random.default_rng(next(seeds)).integers(235, 256, (HEIGHT, WIDTH, 3), np.uint8)
    picture = Image.fromarray(noise)
    ImageDraw.Draw(picture).text(
        (WIDTH / 2, HEIGHT / 2), "Harbour", "navy", anchor="mm", font_size=64
    )
    file = BytesIO()
    picture.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def stream_beside_a_picture(client: Client) -> Json:
    """Streams a reply for as long as another client waits for the first token of a picture."""
    body = {"prompt": "Once", "max_tokens": STREAM_TOKENS, "ignore_eos": True, "logprobs": 0}
    times = []
    with ThreadPoolExecutor(1) as other_client:
        reply = None
        for _ in client.stream("/v1/completions", body):
            times.append(time.perf_counter())
            reply = reply or other_client.submit(client.chat, with_new_picture(), 1)
            if reply.done():
                break
    assert reply
    return {
        "first_token_seconds": reply.result().ttft,
        "chunks_per_second": len(times) / (times[-1] - times[0]),
        "longest_gap_seconds": max(later - earlier for earlier, later in pairwise(times)),
    }


def compare(client: Client, ask_peer: AskPeer, turns: int) -> Json:
    client.chat(with_new_picture(), 1)  # This loads the tower.
    tries = {
        dtype: ask_peer(messages=with_new_picture(), dtype=dtype)["seconds"] for dtype in DTYPES
    }
    dtype = min(tries, key=tries.__getitem__)
    seconds = defaultdict(list)
    for _ in range(turns):
        messages = with_new_picture()
        first = client.chat(messages, REPLY_TOKENS)
        reply = {"role": "assistant", "content": first.text}
        second = client.chat([*messages, reply, {"role": "user", "content": FOLLOW_UP}], 1)
        theirs = ask_peer(messages=messages, dtype=dtype)
        if theirs["tokens"] != first.prompt_tokens:
            raise SystemExit(f"{first.prompt_tokens} tokens against {theirs['tokens']}")
        seconds["lucebox"].append(first.ttft)
        seconds["next_turn"].append(second.ttft)
        seconds["transformers"].append(theirs["seconds"])
    medians = {name: statistics.median(seconds[name]) for name in seconds}
    return {
        "prompt_tokens": first.prompt_tokens,
        "reply": first.text,
        "transformers_tries": tries,
        "seconds": medians,
        "ratio": medians["transformers"] / medians["lucebox"],
        "next_turn_to_first": medians["lucebox"] / medians["next_turn"],
        "beside_a_stream": stream_beside_a_picture(client),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--torch", required=True, metavar="PYTHON")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads", type=int, default=machine.usable_cores())
    parser.add_argument("--quant", default="auto")
    args = parser.parse_args()
    flags = {"device": "cpu", "threads": args.threads, "quant": args.quant}
    for model in args.models:
        os.environ["LUCEBOX_MODEL"] = model
        settings = load_settings()
        with fresh_daemon(settings, flags, TIMEOUT_SECONDS) as client:
            path = find_model(settings).path
            with peer_process(args.torch, "images_peer.py", path, args.threads) as ask_peer:
                print(json.dumps({"model": model} | compare(client, ask_peer, args.turns)))


if __name__ == "__main__":
    main()
