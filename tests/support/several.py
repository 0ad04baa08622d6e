"""Several tiny models in a models folder, and a server in this process that loads them."""

from contextlib import contextmanager
from functools import partial

from lucebox.server.served import load_served
from lucebox.settings import load_settings
from support import pooling, tiny, vision
from support.serving import around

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
    with around(load_served(settings), settings) as server:
        del server.served  # It would outlive its unloading.
        yield server


def statuses(server):
    return {entry["id"]: entry["status"] for entry in server.get("/v1/models")["data"]}


def loaded(server):
    return {name for name, status in statuses(server).items() if status == "loaded"}
