"""Chooses a model's name. A converter names a model after its folder, whatever that was called."""

import re
from pathlib import Path

from lucebox.checkpoint.file_names import QUANT_TAG, SPLIT_NAME, words_of

# Each of these words alone says nothing about which model it is.
EMPTY_WORD = re.compile(
    r"models?|ggml|gguf|hf|huggingface|safetensors|pytorch|weights|checkpoints?|ckpt|step|snapshots?"
    r"|merged?|out|outputs?|final|converted|export(ed)?|source|src|original|main|work(dir|space)?"
    r"|downloads?|te?mp|unknown|none|null|n|a|fp\d+|\d+bit|v?\d+|sha256|blobs"
    r"|(?=\D*\d)[0-9a-f]{7,}"
)
SCRATCH_FOLDER = re.compile(
    r"unsloth.gguf.|tmp\w{8}$|[0-9a-f]{8}(.[0-9a-f]{4}){3}.[0-9a-f]{12}$", re.I
)
HUB_CACHE_FOLDER = re.compile(r"models--.+?--(.+)")


def gguf_name(stated: object, path: Path, repository: str | None) -> str:
    """Returns the first that names a model of: `general.name`, the file, and where it came from."""
    stem = gguf_stem(path.name)
    candidates = [stated, stem, repository, _cached_repository(path), path.parent.name]
    return next((name for name in candidates if isinstance(name, str) and is_telling(name)), stem)


def gguf_stem(file_name: str) -> str:
    split = SPLIT_NAME.fullmatch(file_name)
    return split[1] if split else file_name.removesuffix(".gguf")


def folder_name(folder: Path) -> str:
    """A folder in the hub's own cache is named by a commit."""
    return _cached_repository(folder) or folder.name


def is_telling(name: str) -> bool:
    if not name.isprintable() or SCRATCH_FOLDER.match(name):
        return False
    return not all(map(EMPTY_WORD.fullmatch, words_of(QUANT_TAG.sub("", name))))


def _cached_repository(path: Path) -> str | None:
    matches = filter(None, map(HUB_CACHE_FOLDER.fullmatch, reversed(path.parts)))
    return next((match[1] for match in matches), None)
