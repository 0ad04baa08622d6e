"""Several tiny models in a models folder, and a server in this process that loads them."""

import asyncio
import json
from contextlib import contextmanager
from functools import partial
from unittest import mock

from lucebox.server.fleet import room
from lucebox.server.served import load_served
from lucebox.settings import load_settings
from support import pooling, tiny, vision
from support.serving import around, wait_until

OWNER = "acme"


def _write_pooling(kind, folder):
    return pooling.write(folder.parent, kind).rename(folder)


# The chat models have different weights, so a reply shows which of them gave it.
WRITERS = {
    "alpha": tiny.write_safetensors,
    "beta": partial(tiny.write_safetensors, config=tiny.FAMILIES["llama3"]),
    "gamma": partial(tiny.write_safetensors, config=tiny.FAMILIES["smollm3"]),
    "seer": vision.write_smolvlm,
    "embedder": partial(_write_pooling, "bert"),
    "reranker": partial(_write_pooling, "bert-cross"),
}


def write_models(models, names=WRITERS):
    """Lays the models out as downloads of acme/NAME, and returns the models folder."""
    for name in names:
        WRITERS[name](models / OWNER / name)
    return models


@contextmanager
def serving(models, default="alpha", **options):
    """For the real command, use `daemon("acme/alpha", "--models", models)` instead."""
    options = {"threads": 1, "quant": "none"} | options
    settings = load_settings(model=f"{OWNER}/{default}", models=models, **options)
    # Collecting the whole test run's heap at each load would take longer than the test.
    unsettled = mock.patch.object(room, "settle_heap", lambda _: None)
    with unsettled, around(load_served(settings), settings) as server:
        del server.served  # It would outlive its unloading.
        yield server


def tables(names, **values):
    """Returns a config.toml that gives each of the models these settings."""
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
    return "".join(f"[models.{name}]\n{lines}" for name in names)


def statuses(server):
    return {entry["id"]: entry["status"] for entry in server.get("/v1/models")["data"]}


def loaded(server):
    return {name for name, status in statuses(server).items() if status == "loaded"}


def bits_of(server, model, prompt=tiny.PROMPT[:40]):
    """Returns the log-probabilities of a few tokens."""
    body = {"prompt": prompt, "max_tokens": 3, "logprobs": 2, "temperature": 0}
    return server.post("/v1/completions", model=model, **body)["choices"][0]["logprobs"]


def unload(server, name):
    """This is for a server in this process."""
    unloading = server.fleet.unload(server.fleet.find(name))
    asyncio.run_coroutine_threadsafe(unloading, server.loop).result(60)


def wait_until_idle(server):
    """A reply reaches its client a moment before its request lets go of the model."""
    wait_until(lambda: not any(holder.users for holder in server.fleet.holders))
