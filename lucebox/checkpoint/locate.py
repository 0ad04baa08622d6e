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

REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
DEFAULT_QUANT = "Q4_K_M"
# Files are downloaded in this order. Weights come last, so a folder with all of them is complete.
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
    path: Path  # The path is a safetensors folder or a GGUF file.
    name: str | None = None  # A download is named here, since its path may be a hash.


def locate(model: str, models: Path) -> Location:
    """Finds a model, and downloads it into the folder `models` if need be.

    `model` is a file, a folder or a Hugging Face id, and the last two may end in `:QUANT`.
    A relative path is also tried in `models`.
    """
    try:
        return _locate(model, models)
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"cannot open {model}: {error}") from None


def _locate(model: str, models: Path) -> Location:
    source = model
    quant = None
    if ":" in model and not Path(model).expanduser().exists():
        source, _, quant = model.rpartition(":")
    is_hub_id = REPOSITORY_ID.fullmatch(source) and not source.endswith((".gguf", ".safetensors"))
    path = Path(source).expanduser().absolute()
    if not path.exists() and not is_hub_id:
        path = models / source
    if path.is_dir():
        return Location(_find_in_folder(path.resolve(), quant, source))
    if path.exists() and not quant:
        stands_for_folder = path.suffix == ".safetensors" or path.name == "config.json"
        return Location(path.parent.resolve() if stands_for_folder else path)
    if not is_hub_id:
        raise CheckpointError(f"{model} is not a file, a folder or a Hugging Face id (owner/name)")
    path = downloaded(source, quant, models) or _download(source, quant, models)
    return Location(path, source.partition("/")[2])


def _find_in_folder(folder: Path, quant: str | None, label: str) -> Path:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    names = [str(path.relative_to(folder)) for path in paths]
    if not quant and _is_safetensors(names):
        return folder
    return folder / _choose_gguf(names, quant, label)


def _is_safetensors(names: list[str]) -> bool:
    has_gguf = any(name.endswith(".gguf") for name in names)
    has_weights = any(fnmatch(name, "model*.safetensors") for name in names)
    return has_weights or ("config.json" in names and not has_gguf)


def _gguf_models(names: Iterable[str]) -> list[str]:
    """Returns the first file of each GGUF model among `names`, without vision projectors."""
    files = (name for name in names if name.endswith(".gguf") and "mmproj" not in name.lower())
    return sorted({split_parts(name)[0] for name in files})


def _choose_gguf(names: Iterable[str], quant: str | None, label: str) -> str:
    """Returns the first file of the checkpoint that `quant` names."""
    models = _gguf_models(names)
    if not models:
        raise CheckpointError(f"{label} holds no {'GGUF file' if quant else 'model'}")
    if len(models) == 1 and not quant:
        return models[0]
    tag = re.escape(quant or DEFAULT_QUANT)
    pattern = re.compile(rf"(^|[-._/]){tag}(-\d+-of-\d+)?(\.gguf)?$", re.IGNORECASE)
    # The shortest name wins, so that Q4_K_M is not taken to mean UD-Q4_K_M.
    if matches := sorted(filter(pattern.search, models), key=len):
        return matches[0]
    problem = f"has no {quant} file" if quant else "holds several models, so add :QUANT"
    raise CheckpointError(f"{label} {problem}; it has {', '.join(models)}")


def installed(models: Path) -> list[str]:
    """Lists the complete checkpoints in the models folder, each as `locate` takes it."""
    names = [str(path.relative_to(models)) for path in sorted(models.rglob("*"))]
    weight_files = [Path(name) for name in names if fnmatch(Path(name).name, "model*.safetensors")]
    folders = {str(path.parent) for path in weight_files}
    candidates = sorted({*folders, *_gguf_models(names)})
    return [name for name in candidates if not name.startswith(".") and _is_complete(models / name)]


def files_of(path: Path) -> list[Path]:
    """Returns the files that a checkpoint must have. A draft model may have no tokenizer."""
    if not path.is_dir():
        return [path.with_name(name) for name in split_parts(path.name)]
    return [*shard_paths(path), path / "config.json"]


def _is_complete(path: Path) -> bool:
    with suppress(OSError, CheckpointError):
        return all(file.exists() for file in files_of(path))
    return False


def downloaded(repository: str, quant: str | None, models: Path) -> Path | None:
    """Finds a complete download in `models` or in the hub's own cache, without the network."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = [models / repository]
    with suppress(OSError):
        root = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
        snapshot = root / "snapshots" / (root / "refs/main").read_text().strip()
        # Other programs fetch only the files that they need, which may leave out the tokenizer.
        tokenizer_files = ("tokenizer.json", "tokenizer_config.json")
        has_tokenizer = all((snapshot / name).exists() for name in tokenizer_files)
        if has_tokenizer or not any(snapshot.glob("*.safetensors")):
            folders.append(snapshot)
    for folder in folders:
        with suppress(OSError, CheckpointError):
            path = _find_in_folder(folder, quant, repository)
            if _is_complete(path):
                return path
    return None


def _download(repository: str, quant: str | None, models: Path) -> Path:
    # This module is slow to import, and most starts need no download.
    from lucebox.checkpoint.download import download, list_files

    files = list_files(repository)
    folder = models / repository
    if not quant and _is_safetensors(list(files)):
        names = [name for pattern in SAFETENSORS_FILES for name in files if fnmatch(name, pattern)]
        path = folder
    else:
        names = split_parts(_choose_gguf(files, quant, repository))
        path = folder / names[0]
    if missing := [name for name in names if name not in files]:
        raise CheckpointError(f"{repository} lacks the part {missing[0]}")
    download(repository, [files[name] for name in names], folder)
    return path
