"""The names that a GGUF model goes by, on the disk or before its download."""

from contextlib import suppress
from pathlib import Path

from lucebox.checkpoint.file_names import QUANT_TAG, choose_gguf
from lucebox.checkpoint.gguf_file import read_leading_keys
from lucebox.checkpoint.location import Location, listed_names
from lucebox.checkpoint.model_name import gguf_name, gguf_stem, is_telling
from lucebox.errors import CheckpointError


def gguf_banner(model: Location) -> str:
    """Returns the name that the model has when it is served alone."""
    stated = None
    with suppress(OSError, CheckpointError):
        stated = read_leading_keys(model.path, model.storage).get("general.name")
    return gguf_name(stated, model.path, model.name)


def gguf_aliases(model: Location, folder: Path, banner: str, labels: list[str]) -> list[str]:
    """Returns the other names, the most exact first. Each label is a name of the `folder`."""
    file = str(model.path.relative_to(folder))
    stem = gguf_stem(model.path.name)
    aliases = [stem, model.path.name] if is_telling(stem) else []
    aliases += [f"{label}{mark}{file}" for label in labels for mark in ":/"]
    aliases += [f"{label}:{tag}" for tag in _tags_of(model, folder) for label in (*labels, banner)]
    return aliases + labels


def _tags_of(model: Location, folder: Path) -> list[str]:
    """UD-Q4_K_M is also Q4_K_M, unless the repository has a plain one."""
    file = str(model.path.relative_to(folder))
    tags = QUANT_TAG.findall(file)[-1:]
    if tags and tags[0].upper().startswith("UD-"):
        plain = tags[0].partition("-")[2]
        names = model.storage.names(folder) + listed_names(folder)
        with suppress(CheckpointError):
            if choose_gguf(names, plain, file) == file:
                tags.append(plain)
    return tags
