"""Turns what the user typed into files on disk, downloading them if need be."""

import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint.gguf import split_parts
from lucebox.checkpoint.safetensors import shard_paths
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
    "mtp*.safetensors",
    "model*.safetensors",
)


class Location(NamedTuple):
    path: Path  # a safetensors folder or a GGUF file
    name: str | None = None  # if the path does not tell


def locate(model: str, models: Path) -> Location:
    """`model` is a file, a folder or a Hugging Face id; the last two may end in `:QUANT`.
    A relative path is also tried in the folder `models`, which downloads go to."""
    try:
        return _locate(model, models)
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"cannot open {model}: {error}") from None


def _locate(model: str, models: Path) -> Location:
    place, quant = model, None
    if ":" in model and not Path(model).expanduser().exists():
        place, _, quant = model.rpartition(":")
    is_id = REPOSITORY.fullmatch(place) and not place.endswith((".gguf", ".safetensors"))
    path = Path(place).expanduser().absolute()
    if not path.exists() and not is_id:
        path = models / place
    if path.is_dir():
        return Location(_in_folder(path.resolve(), quant, place))
    if path.exists() and not quant:
        is_shard = path.suffix == ".safetensors" or path.name == "config.json"
        return Location(path.parent.resolve() if is_shard else path)
    if not is_id:
        raise CheckpointError(f"{model} is not a file, a folder or a Hugging Face id (owner/name)")
    path = downloaded(place, quant, models) or _download(place, quant, models)
    return Location(path, place.partition("/")[2])


def _in_folder(folder: Path, quant: str | None, label: str) -> Path:
    names = [str(p.relative_to(folder)) for depth in ("*", "*/*") for p in folder.glob(depth)]
    if not quant and _is_safetensors(names):
        return folder
    return folder / _choose_gguf(names, quant, label)


def _is_safetensors(names: list[str]) -> bool:
    has_gguf = any(name.endswith(".gguf") for name in names)
    has_weights = any(fnmatch(name, "model*.safetensors") for name in names)
    return has_weights or ("config.json" in names and not has_gguf)


def _gguf_models(names: Iterable[str]) -> list[str]:
    """The first file of each."""
    files = (name for name in names if name.endswith(".gguf") and "mmproj" not in name.lower())
    return sorted({split_parts(name)[0] for name in files})


def _choose_gguf(names: Iterable[str], quant: str | None, label: str) -> str:
    """The first file of the checkpoint that `quant` names."""
    models = _gguf_models(names)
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


def installed(models: Path) -> list[str]:
    """The complete checkpoints in the models folder, each as `locate` takes it."""
    names = [str(path.relative_to(models)) for path in sorted(models.rglob("*"))]
    folders = {str(Path(n).parent) for n in names if fnmatch(Path(n).name, "model*.safetensors")}
    found = sorted({*folders, *_gguf_models(names)})
    return [name for name in found if name[0] != "." and _is_complete(models / name)]


def files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path.with_name(name) for name in split_parts(path.name)]
    return [*shard_paths(path), path / "config.json"]  # a drafter may have no tokenizer


def _is_complete(path: Path) -> bool:
    with suppress(OSError, CheckpointError):
        return all(file.exists() for file in files_of(path))
    return False


def downloaded(repository: str, quant: str | None, models: Path) -> Path | None:
    """By us or by the hub's own client. Looking needs no network, so a warm start waits on none."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = [models / repository]
    with suppress(OSError):
        root = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
        snapshot = root / "snapshots" / (root / "refs/main").read_text().strip()
        # Other programs fetch only the files that they need.
        has_rest = all((snapshot / f"tokenizer{x}.json").exists() for x in ("", "_config"))
        if has_rest or not any(snapshot.glob("*.safetensors")):
            folders.append(snapshot)
    for folder in folders:
        with suppress(OSError, CheckpointError):
            if _is_complete(path := _in_folder(folder, quant, repository)):
                return path
    return None


def _download(repository: str, quant: str | None, models: Path) -> Path:
    from lucebox.checkpoint.download import (  # slow to import, and seldom needed
        download,
        list_files,
    )

    files, folder = list_files(repository), models / repository
    if is_folder := not quant and _is_safetensors(list(files)):
        wanted = [name for pattern in SAFETENSORS_FILES for name in files if fnmatch(name, pattern)]
    else:
        wanted = split_parts(_choose_gguf(files, quant, repository))
    if lacking := [name for name in wanted if name not in files]:
        raise CheckpointError(f"{repository} lacks the part {lacking[0]}")
    download(repository, [files[name] for name in wanted], folder)
    return folder if is_folder else folder / wanted[0]
