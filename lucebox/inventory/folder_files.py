"""Sorts the files in the models folder by checkpoint, whether or not their downloads have ended.

The folder may be shared with other programs, so a file of doubtful use belongs to no checkpoint.
"""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from lucebox.checkpoint.file_names import LISTING_FILE, PARTIAL_SUFFIX, split_parts
from lucebox.checkpoint.locate_tower import root_of
from lucebox.checkpoint.location import is_repository_id
from lucebox.checkpoint.projector_names import is_named_for, is_projector, projectors_for
from lucebox.checkpoint.sentence_files import sentence_file_names
from lucebox.checkpoint.shards import (
    CONFIG_FILE,
    GPTQ_CONFIG_FILE,
    INDEX_FILE,
    PROCESSOR_FILES,
    TOKENIZER_SETTINGS,
    VOCABULARIES,
    has_weights,
    is_head_file,
    is_lone_head,
    shard_paths,
    tower_paths,
)
from lucebox.checkpoint.storage import DISK
from lucebox.checkpoint.stored import DRAFT_FOLDER, SCORER_FOLDER, is_module_folder, walk_models
from lucebox.checkpoint.watch import Watch
from lucebox.errors import CheckpointError
from lucebox.loader.find import may_have_tower

UNFINISHED = re.compile(rf"\.\w+{re.escape(PARTIAL_SUFFIX)}$")  # The word is the file's version.
USUAL_SHARD = re.compile(r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors")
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
    """A file that no load or download would touch, such as a README or a LoRA, belongs to none."""
    found: dict[Path, list[Path]] = {}
    ggufs = defaultdict(list)
    for folder, names in walk_models(models, Watch()):
        if folder != models and _holds_safetensors(folder, names, models):
            found[folder] = _safetensors_files(folder)
        for name in names:
            final = _final_name(name)
            if final.endswith(".gguf") and not final.startswith("._"):
                ggufs[folder / split_parts(final)[0]].append(folder / name)

    for tower, owners in _owners_of_towers(list(ggufs)).items():
        tower_files = ggufs.pop(tower)
        for owner in owners:
            ggufs[owner] += tower_files
    found |= ggufs
    for path, files in found.items():
        download = download_folder(path, models)
        if download and (download / LISTING_FILE).exists():
            files.append(download / LISTING_FILE)
    return found


def role_folder(path: Path, models: Path) -> Path:
    """Returns the folder of the models, of the drafters or of the scorers that a path is in."""
    folders = (models / DRAFT_FOLDER, models / SCORER_FOLDER)
    return next((folder for folder in folders if folder in path.parents), models)


def download_folder(path: Path, models: Path) -> Path | None:
    """Returns the folder owner/name that a path within `models` lies in, if there is one."""
    base = role_folder(path, models)
    repository = "/".join(path.relative_to(base).parts[:2])
    return base / repository if is_repository_id(repository) else None


def _final_name(name: str) -> str:
    """Returns the name that a file will have once its download has ended."""
    return UNFINISHED.sub("", name) if name.endswith(PARTIAL_SUFFIX) else name


def _is_unfinished_shard(name: str) -> bool:
    return name.endswith(PARTIAL_SUFFIX) and _final_name(name).endswith(".safetensors")


def _holds_safetensors(folder: Path, names: list[str], models: Path) -> bool:
    finals = list(map(_final_name, names))
    is_downloading = any(map(_is_unfinished_shard, names))
    if has_weights(finals) or is_lone_head(finals) or is_downloading:
        return not is_module_folder(folder)
    # A download starts with the small files, but any program may have a config.json.
    are_small = SMALL_FILES.union([LISTING_FILE], sentence_file_names(finals)).issuperset(finals)
    if (
        not are_small
        or set(names) <= {CONFIG_FILE, LISTING_FILE}
        or folder != download_folder(folder, models)
    ):
        return False
    files = {folder / name for name in DISK.names(folder) if not (folder / name).is_dir()}
    return files <= {*_safetensors_files(folder), folder / LISTING_FILE}


def _safetensors_files(folder: Path) -> list[Path]:
    shards = set()
    with suppress(OSError, CheckpointError):
        shards.update(shard_paths(folder, mtp=True))
        shards.update(tower_paths(folder))

    def is_own(name: str) -> bool:
        final = _final_name(name)
        if final in SMALL_FILES or sentence_file_names([final]) or folder / final in shards:
            return True
        is_shard = _is_unfinished_shard(name) or is_head_file(final) or USUAL_SHARD.fullmatch(final)
        return bool(is_shard) and "/" not in name

    return [folder / name for name in sorted(DISK.names(folder)) if is_own(name)]


def _owners_of_towers(ggufs: list[Path]) -> dict[Path, list[Path]]:
    """Among loose files, a projector may well be for a model that lies elsewhere."""
    users = defaultdict(list)
    projectors = [path for path in ggufs if is_projector(str(path.relative_to(root_of(path))))]
    for model in ggufs:
        root = root_of(model)
        if model not in projectors and any(root in path.parents for path in projectors):
            names = [str(path.relative_to(root)) for path in ggufs if root in path.parents]
            for name in projectors_for(str(model.relative_to(root)), names):
                users[root / name].append(model)
    return {
        tower: models
        for tower, models in users.items()
        if tower in projectors and all(_is_surely_for(tower, model) for model in models)
    }


def _is_surely_for(tower: Path, model: Path) -> bool:
    with suppress(OSError, CheckpointError):
        is_one_download = (root_of(model) / LISTING_FILE).exists()
        return is_one_download or (is_named_for(tower, model) and may_have_tower(model))
    return False
