"""Lays models out as Ollama and the hub's own client do, and makes inventories of them."""

import hashlib
import json
import os
import shutil

from lucebox.inventory.inventory import Inventory
from lucebox.inventory.tables import with_own_table
from lucebox.loader.find import find_model
from lucebox.models import open_checkpoint
from lucebox.settings import load_settings

LIBRARY = "registry.ollama.ai/library"


def pull(store, manifest, **layers):
    """Lays a model out as `ollama pull` does, and returns the path of its first blob."""
    entries = []
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, content in layers.items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / f"blobs/sha256-{digest}").write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        entries.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    path = store / "manifests" / manifest
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 2, "layers": entries}))
    return store / "blobs" / entries[0]["digest"].replace(":", "-")


def cache_on_hub(cache, repository, files):
    """Returns the snapshot, whose files are links to blobs."""
    root = cache / f"models--{repository.replace('/', '--')}"
    snapshot = root / "snapshots" / ("ab" * 20)
    for folder in (snapshot, root / "blobs", root / "refs"):
        folder.mkdir(parents=True)
    (root / "refs/main").write_text(snapshot.name)
    for index, file in enumerate(files):
        shutil.copy(file, root / f"blobs/{index}")
        (snapshot / file.name).symlink_to(f"../../blobs/{index}")
    return snapshot


def put(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    return target


def age(root):
    """What has changed a moment ago is always read again, so this makes it all older."""
    for path in [root, *root.rglob("*")]:
        os.utime(path, (1e9, 1e9), follow_symlinks=False)


def inventory_of(model=None, **flags):
    """Returns the inventory of a daemon that has loaded this model."""
    settings = with_own_table(load_settings(model=model and str(model), **flags))
    checkpoint = open_checkpoint(*find_model(settings))
    return Inventory(settings, settings.model_name or checkpoint.name, checkpoint.path)


def ids(inventory):
    return [entry.name for entry in inventory.entries()]
