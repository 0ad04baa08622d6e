"""Finds the files of a safetensors checkpoint, and the tensors that a text model needs of them."""

import re
from pathlib import Path, PurePath

from lucebox.checkpoint.base import MTP_PREFIX
from lucebox.checkpoint.file_names import PARTIAL_SUFFIX, words_of
from lucebox.checkpoint.folder_tokenizer import VOCABULARY_FILES
from lucebox.checkpoint.storage import DISK, Storage
from lucebox.errors import CheckpointError

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
# AutoGPTQ keeps here what transformers keeps under the config's `quantization_config`.
GPTQ_CONFIG_FILE = "quantize_config.json"
SINGLE_FILE = "model.safetensors"
# These say how an image is prepared for the tower.
PREPROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"
PROCESSOR_FILES = (PREPROCESSOR_FILE, PROCESSOR_FILE)
# Only the first of these that exists is fetched. With the last alone, the refusal names it.
VOCABULARIES = (*VOCABULARY_FILES, "tekken.json")
TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)

# The towers for images and sound may lie at the top, under the model, or under its text part.
TOWER = re.compile(
    r"(model\.)?(language_model\.)?(model\.)?"
    r"(?P<tower>visual|vision_|audio_|embed_vision|embed_audio|multi_modal|connector)"
)
AUDIO = re.compile(r"^mm\.a\.|\b(audio_|embed_audio)")
# These are never read: Mistral's own format, a LoRA, and what macOS leaves beside a copy.
NOT_WEIGHTS = re.compile(r"consolidated|adapter|\.")
NOT_A_SINGLE_FILE = re.compile(rf"^({NOT_WEIGHTS.pattern})|-\d+-of-\d+\.")


def tokenizer_files(names: list[str]) -> list[str]:
    """Returns those of a folder's files that its tokenizer is made from."""
    vocabularies = [name for name in VOCABULARIES if name in names]
    return vocabularies[:1] + [name for name in TOKENIZER_SETTINGS if name in names]


def is_needed(tensor: str, mtp: bool) -> bool:
    return not TOWER.match(tensor) and (mtp or not tensor.startswith(MTP_PREFIX))


def name_in_tower(tensor: str) -> str | None:
    """Returns a vision tower's tensor's name without the modules around it, and None for others."""
    match = TOWER.match(tensor)
    return tensor[match.start("tower") :] if match and not AUDIO.search(tensor) else None


def is_head_file(name: str) -> bool:
    """Tells whether a file is named as an MTP head is, such as model_mtp.safetensors."""
    return name.endswith(".safetensors") and "mtp" in words_of(name)


def has_weights(names: list[str]) -> bool:
    """Tells whether a folder with these files has weights that could be a whole checkpoint's."""
    files = [name for name in _weight_files(names) if not is_head_file(name)]
    if CONFIG_FILE not in names:
        return any(name.startswith("model") for name in files)
    return any(not NOT_WEIGHTS.match(name) for name in files)


def is_lone_head(names: list[str]) -> bool:
    """Tells whether a folder's only weights are an MTP head, which needs no config."""
    files = _weight_files(names)
    # A head is downloaded before its model.
    is_more_to_come = INDEX_FILE in names or any(name.endswith(PARTIAL_SUFFIX) for name in names)
    return bool(files) and not is_more_to_come and all(map(is_head_file, files))


def shard_paths(path: Path, storage: Storage = DISK, mtp: bool = False) -> list[Path]:
    """Returns a checkpoint's weight files, leaving out those that hold no needed tensor.

    `path` is a folder, or the file of an MTP head.
    """
    if not storage.is_folder(path):
        return [path]
    names = storage.names(path)
    files = _weight_files(names)
    if is_lone_head(names):
        return [path / name for name in files]

    weight_map = _current_weight_map(path, names, storage)
    shards = {shard for tensor, shard in weight_map.items() if is_needed(tensor, mtp)}
    shards = shards or {_single_file(path, files)}
    if mtp and not any(tensor.startswith(MTP_PREFIX) for tensor in weight_map):
        shards.update(filter(is_head_file, files))
    return [path / shard for shard in sorted(shards)]


def tower_paths(folder: Path, storage: Storage = DISK) -> list[Path]:
    """Returns the weight files that may hold a tower."""
    names = storage.names(folder)
    if weight_map := _current_weight_map(folder, names, storage):
        shards = {shard for tensor, shard in weight_map.items() if name_in_tower(tensor)}
        return [folder / shard for shard in sorted(shards)]
    return [folder / _single_file(folder, _weight_files(names))]


def _current_weight_map(folder: Path, names: list[str], storage: Storage) -> dict[str, str]:
    weight_map = _weight_map(folder, storage) if INDEX_FILE in names else {}
    # A tool that merges shards into one file often leaves their index behind.
    return {} if SINGLE_FILE in names and SINGLE_FILE not in weight_map.values() else weight_map


def _weight_files(names: list[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)


def _single_file(folder: Path, files: list[str]) -> str:
    """AutoGPTQ, for one, gives a model's only file a name of its own."""
    if SINGLE_FILE in files:
        return SINGLE_FILE
    match [name for name in files if not NOT_A_SINGLE_FILE.search(name) and not is_head_file(name)]:
        case [name]:
            return name
    if files:
        raise CheckpointError(f"{folder} has no {SINGLE_FILE}, and no {INDEX_FILE} for {files[0]}")
    raise CheckpointError(f"{folder} has no {SINGLE_FILE} (pickled weights are never read)")


def _weight_map(folder: Path, storage: Storage) -> dict[str, str]:
    index = folder / INDEX_FILE
    weight_map = storage.read_json(index).get("weight_map")
    if isinstance(weight_map, dict):
        shards = weight_map.values()
        if all(isinstance(shard, str) for shard in shards) and all(map(_is_inside, set(shards))):
            return weight_map
    raise CheckpointError(f"{index} must map tensors to files in its own folder")


def _is_inside(name: str) -> bool:
    path = PurePath(name)
    return name.isprintable() and bool(path.name) and not path.root and ".." not in path.parts
