"""Sorts the files in the models folder by checkpoint, whether or not their downloads have ended."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lucebox.checkpoint.file_names import LISTING_FILE, PARTIAL_SUFFIX, split_parts
from lucebox.checkpoint.locate_tower import root_of
from lucebox.checkpoint.location import is_repository_id
from lucebox.checkpoint.projector_names import is_projector, projectors_for
from lucebox.checkpoint.sentence_files import sentence_file_names
from lucebox.checkpoint.shards import (
    CONFIG_FILE,
    GPTQ_CONFIG_FILE,
    INDEX_FILE,
    PROCESSOR_FILES,
    TOKENIZER_SETTINGS,
    VOCABULARIES,
)
from lucebox.checkpoint.stored import DRAFT_FOLDER, SCORER_FOLDER, is_module_folder
from lucebox.checkpoint.watch import Watch
from lucebox.errors import CheckpointError
from lucebox.loader.find import may_have_tower

UNFINISHED = re.compile(rf"\.\w+{re.escape(PARTIAL_SUFFIX)}$")  # The word is the file's version.
SMALL_FILES = frozenset(
    (
        CONFIG_FILE,
        INDEX_FILE,
        GPTQ_CONFIG_FILE,
        *PROCESSOR_FILES,
        *TOKENIZER_SETTINGS,
        *VOCABULARIES,
    )
)


def files_by_checkpoint(models: Path) -> dict[Path, list[Path]]:
    """A file that no load or download would touch, such as a README, belongs to none."""
    tree = dict(Watch().walk(models))
    found: dict[Path, list[Path]] = {}
    for folder, names in tree.items():
        if folder != models and (files := _safetensors_files(folder, tree, models)):
            found[folder] = files
        for name in names:
            final = final_name(name)
            if final.endswith(".gguf") and not final.startswith("._"):
                found.setdefault(folder / split_parts(final)[0], []).append(folder / name)

    ggufs = [path for path in found if path.suffix == ".gguf"]
    towers = {path: list(_towers_of(path, ggufs, models)) for path in ggufs}
    for path, own_towers in towers.items():
        found[path] += [file for tower in own_towers for file in found[tower]]
    for tower in set().union(*towers.values()):
        del found[tower]
    for path, files in found.items():
        download = download_folder(path, models)
        if download and LISTING_FILE in tree.get(download, []):
            files.append(download / LISTING_FILE)
    return found


def final_name(name: str) -> str:
    """Returns the name that a file will have once its download has ended."""
    return UNFINISHED.sub("", name)


def role_folder(path: Path, models: Path) -> Path:
    """Returns the folder of the models, of the drafters or of the scorers that a path is in."""
    folders = (models / DRAFT_FOLDER, models / SCORER_FOLDER)
    return next((folder for folder in folders if folder in path.parents), models)


def download_folder(path: Path, models: Path) -> Path | None:
    """Returns the folder owner/name that a path within `models` lies in, if there is one."""
    base = role_folder(path, models)
    repository = "/".join(path.relative_to(base).parts[:2])
    return base / repository if is_repository_id(repository) else None


def _safetensors_files(folder: Path, tree: dict[Path, list[str]], models: Path) -> list[Path]:
    finals = {name: final_name(name) for name in tree[folder]}
    weights = [name for name, final in finals.items() if final.endswith(".safetensors")]
    small = [name for name, final in finals.items() if final in SMALL_FILES]
    if is_module_folder(folder):
        return []
    # A download starts with the small files, but a GGUF repository may have a config too.
    is_begun = folder == download_folder(folder, models) and not _has_gguf(folder, tree)
    if not weights and not is_begun:
        return []
    nearby = [
        str((each / name).relative_to(folder))
        for each, names in tree.items()
        if folder in (each, each.parent)
        for name in names
    ]
    sentence_files = [name for name in nearby if sentence_file_names([final_name(name)])]
    return [folder / name for name in weights + small + sentence_files]


def _has_gguf(folder: Path, tree: dict[Path, list[str]]) -> bool:
    within = (name for each in tree if each.is_relative_to(folder) for name in tree[each])
    return any(final_name(name).endswith(".gguf") for name in within)


def _towers_of(model: Path, ggufs: list[Path], models: Path) -> Iterator[Path]:
    with suppress(OSError, CheckpointError):
        root = root_of(model)
        names = [str(path.relative_to(root)) for path in ggufs if root in path.parents]
        own_name = str(model.relative_to(root))
        projectors = [] if is_projector(own_name) else projectors_for(own_name, names)
        # Among loose files, a projector may well be for a model that lies elsewhere.
        if projectors and (download_folder(model, models) or may_have_tower(model)):
            yield from (root / name for name in projectors)
