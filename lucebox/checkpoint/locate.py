"""Turns what the user typed into files on disk, downloading them if need be."""

import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint.gguf import split_parts
from lucebox.checkpoint.safetensors import shard_paths
from lucebox.console import console
from lucebox.errors import CheckpointError

REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
USUAL_QUANT = "Q4_K_M"
# In download order. Weights come last, so whoever finds them all can count on the rest.
SAFETENSORS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
    "model*.safetensors",
)


class Location(NamedTuple):
    path: Path  # a safetensors folder or a GGUF file
    name: str | None = None  # if the path does not tell


def locate(model: str) -> Location:
    """`model` is a file, a folder or a Hugging Face id; the last two may end in `:QUANT`."""
    try:
        return _locate(model)
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"cannot open {model}: {error}") from None


def _locate(model: str) -> Location:
    place, quant = model, None
    if ":" in model and not Path(model).expanduser().exists():
        place, _, quant = model.rpartition(":")
    path = Path(place).expanduser().absolute()
    if path.is_dir():
        return Location(_in_folder(path.resolve(), quant, place))
    if path.exists() and not quant:
        is_shard = path.suffix == ".safetensors" or path.name == "config.json"
        return Location(path.parent.resolve() if is_shard else path)
    if not REPOSITORY.fullmatch(place) or place.endswith((".gguf", ".safetensors")):
        raise CheckpointError(f"{model} is not a file, a folder or a Hugging Face id (owner/name)")
    return Location(_cached(place, quant) or _download(place, quant), place.partition("/")[2])


def _in_folder(folder: Path, quant: str | None, label: str) -> Path:
    names = [str(p.relative_to(folder)) for depth in ("*", "*/*") for p in folder.glob(depth)]
    if not quant and _is_safetensors(names):
        return folder
    return folder / _choose_gguf(names, quant, label)


def _is_safetensors(names: list[str]) -> bool:
    has_gguf = any(name.endswith(".gguf") for name in names)
    has_weights = any(fnmatch(name, "model*.safetensors") for name in names)
    return has_weights or ("config.json" in names and not has_gguf)


def _choose_gguf(names: Iterable[str], quant: str | None, label: str) -> str:
    """The first file of the checkpoint that `quant` names."""
    models = sorted(
        {split_parts(n)[0] for n in names if n.endswith(".gguf") and "mmproj" not in n.lower()}
    )
    if not models:
        raise CheckpointError(f"{label} holds no {'GGUF file' if quant else 'model'}")
    if len(models) == 1 and not quant:
        return models[0]
    wanted = re.escape(quant or USUAL_QUANT)
    pattern = re.compile(rf"(^|[-._/]){wanted}(-\d+-of-\d+)?(\.gguf)?$", re.IGNORECASE)
    # The shortest, so that Q4_K_M is not taken to mean UD-Q4_K_M.
    if matches := sorted(filter(pattern.search, models), key=len):
        return matches[0]
    problem = f"has no {quant} file" if quant else "holds several models, so add :QUANT"
    raise CheckpointError(f"{label} {problem}; it has {', '.join(models)}")


def _cached(repository: str, quant: str | None) -> Path | None:
    """A complete earlier download. Looking needs no network, so a warm start never waits on one."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    with suppress(OSError, CheckpointError):
        snapshot = root / "snapshots" / (root / "refs/main").read_text().strip()
        path = _in_folder(snapshot, quant, repository)
        if path.is_dir():
            small = ("config.json", "tokenizer.json", "tokenizer_config.json")
            needed = [*shard_paths(path), *(path / name for name in small)]
        else:
            needed = [path.with_name(name) for name in split_parts(path.name)]
        if all(file.exists() for file in needed):
            return path
    return None


def _download(repository: str, quant: str | None) -> Path:
    import huggingface_hub as hub  # slow to import, and most starts download nothing

    try:
        names = hub.list_repo_files(repository)
        if is_folder := not quant and _is_safetensors(names):
            wanted = [n for pattern in SAFETENSORS_FILES for n in names if fnmatch(n, pattern)]
        else:
            wanted = split_parts(_choose_gguf(names, quant, repository))
        console.print(f"Downloading {repository}...")
        paths = [Path(hub.hf_hub_download(repository, name)) for name in wanted]
    except CheckpointError:
        raise
    except Exception as error:  # the hub's client and its HTTP library share no base class
        raise CheckpointError(f"cannot download {repository}: {_reason(error)}") from None
    return paths[0].parent if is_folder else paths[0]


def _reason(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"it does not exist, or needs `hf auth login` and its licence (HTTP {status})"
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
