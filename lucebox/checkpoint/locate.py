"""Turns what the user typed into a checkpoint's place: on the disk, or else on the hub."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint import ollama
from lucebox.checkpoint.location import (
    REPOSITORY_ID,
    Location,
    Source,
    checkpoint_of,
    downloaded,
    hub_snapshot,
    installed,
    is_complete,
    is_repository_id,
)
from lucebox.checkpoint.names import Names, without_hub_address
from lucebox.checkpoint.stored import StoredModel, stored_models
from lucebox.errors import CheckpointError

__all__ = ["Location", "downloaded", "installed", "locate"]

REPOSITORY_FILE = re.compile(rf"({REPOSITORY_ID.pattern})/(.+\.(?:gguf|safetensors))")

is_offline = ContextVar("is_offline", default=False)


@contextmanager
def offline() -> Iterator[None]:
    """Refuses whatever is not on the disk, since a client must not be able to start a download."""
    token = is_offline.set(True)
    try:
        yield
    finally:
        is_offline.reset(token)


def locate(
    model: str, models: Path, *, for_draft: bool = False, others: Path | None = None
) -> Location:
    """Finds a checkpoint. The hub is asked only if it is not on the disk, and only for a listing.

    `model` is a file, a folder, a Hugging Face id or an Ollama name. A folder or an id may end in
    `:QUANT`. A relative path is also tried in `models`, where downloads go. Last, it may be the
    name of a model that lies there, or in the folder `others`.
    """
    try:
        return _locate(model, models, for_draft, others)
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"cannot open {model}: {error}") from None


def spelled_out(model: str, models: Path) -> str:
    """Returns the id or the path that a model's name stands for, and any other text as it is."""
    with suppress(OSError, RuntimeError):
        source, _ = split_tag(model)
        if Path(source).expanduser().exists():
            return model
        if is_repository_id(source):
            return _in_downloaded_case(source, models) + model.removeprefix(source)
        if (models / model).exists() or ollama.find_by_name(model):
            return model
        if (repository := without_hub_address(model)) != model:
            return spelled_out(repository, models)
        with suppress(CheckpointError):
            if stored := Names(_runnable(stored_models(models))).choose(model):
                return stored.spec
    return model


def _locate(model: str, models: Path, for_draft: bool, others: Path | None) -> Location:
    try:
        found = _on_disk(model, models, for_draft)
    except CheckpointError:
        # The folder of an owner in `models` may have a model's name, but a user's path is meant.
        is_path = Path(split_tag(model)[0]).expanduser().exists()
        if not is_path and (named := _by_name(model, models, for_draft, others)):
            return named
        raise
    if isinstance(found, Location):
        return found
    if found and (spelling := spelled_out(model, models)) != model:
        return _locate(spelling, models, for_draft, others)
    if found:
        return repository_source(found.repository, models).choose(found.tag, for_draft)
    if (repository := without_hub_address(model)) != model:
        return _locate(repository, models, for_draft, others)
    if named := _by_name(model, models, for_draft, others):
        return named
    raise _unknown_model_error(model, others or models)


def _unknown_model_error(model: str, models: Path) -> CheckpointError:
    suggestion = Names(_runnable(stored_models(models))).suggestion(model)
    if not ollama.LIBRARY_NAME.fullmatch(model):
        return CheckpointError(
            f"{model} is not a file, a folder or a Hugging Face id (owner/name), "
            f"and Ollama has not pulled it{suggestion}"
        )
    return CheckpointError(
        f"no model or file here is named {model}{suggestion or '.'} Downloads are named as on "
        "Hugging Face, such as unsloth/Qwen3-8B-GGUF:Q4_K_M. For a model of Ollama's library, "
        f"run `ollama pull {model}` first"
    )


def _in_downloaded_case(repository: str, models: Path) -> str:
    """The hub takes an id in any case, so another case must not cause a second download."""
    if (models / repository).exists() or hub_snapshot(repository):
        return repository
    stored = filter(None, (model.repository for model in stored_models(models)))
    return next((each for each in stored if each.casefold() == repository.casefold()), repository)


class _OnHub(NamedTuple):
    repository: str
    tag: str | None


def _on_disk(model: str, models: Path, for_draft: bool) -> Location | _OnHub | None:
    """Returns what to ask the hub for, if a repository's model is not all here."""
    source, tag = split_tag(model)
    path = Path(source).expanduser().absolute()
    is_on_hub = not path.exists() and is_repository_id(source)
    if not path.exists() and not is_on_hub:
        path = models / source
        # The name of a file that is not all here yet says where to get it.
        file = REPOSITORY_FILE.fullmatch(model)
        if file and not is_complete(path) and not Path(model.partition("/")[0]).exists():
            source, tag = file.groups()
            is_on_hub = True

    if is_on_hub:
        if local := downloaded(source, tag, models, for_draft=for_draft):
            return Location(local, source.partition("/")[2])
    elif path.is_dir():
        return Source(source, path.resolve()).choose(tag, for_draft)
    elif path.exists() and not tag:
        checkpoint = checkpoint_of(path)
        return Location(path if checkpoint == path else checkpoint.resolve())

    if pulled := ollama.find_by_name(model):
        return Location(pulled.weights(), pulled.name)
    return _OnHub(source, tag) if is_on_hub else None


def _by_name(model: str, models: Path, for_draft: bool, others: Path | None) -> Location | None:
    for folder in filter(None, [models, others]):
        stored = stored_models(folder, with_stores=folder == (others or models))
        if named := Names(stored if for_draft else _runnable(stored)).choose(model, for_draft):
            found = _on_disk(named.spec, folder, for_draft)
            return found if isinstance(found, Location) else None
    return None


def _runnable(stored: Sequence[StoredModel]) -> list[StoredModel]:
    return [model for model in stored if not model.is_drafter]


def variants(model: str, models: Path) -> dict[str, Location]:
    """Returns every model of a folder or a repository, by what the user would type for it.

    The result is empty if `model` names one checkpoint.
    """
    if without_hub_address(model) != model:
        model = spelled_out(model, models)
    path = Path(model).expanduser()
    if path.is_dir():
        return Source(model, path.resolve()).variants(for_draft=False)
    if is_repository_id(model) and not path.exists() and not ollama.find_by_name(model):
        return repository_source(model, models).variants(for_draft=False)
    return {}


def alternatives(location: Location, *, for_draft: bool = False) -> dict[str, Location]:
    """Returns the other checkpoints of a remote one's repository, as `variants` does."""
    root = Path(*location.path.parts[:2])
    found = Source(str(root), root, location.name, location.storage).variants(for_draft)
    return {label: other for label, other in found.items() if other != location}


def split_tag(model: str) -> tuple[str, str | None]:
    if ":" not in model or Path(model).expanduser().exists():
        return model, None
    source, _, tag = model.rpartition(":")
    return source, tag


def repository_source(repository: str, models: Path) -> Source:
    if is_offline.get():
        raise CheckpointError(f"{repository} is not all downloaded: see `lucebox pull`")
    # This module is slow to import, and most starts need no download.
    from lucebox.checkpoint.repository import Repository

    storage = Repository(repository, models)
    return Source(repository, storage.root, storage.root.name, storage)
