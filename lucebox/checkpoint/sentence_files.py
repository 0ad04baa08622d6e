"""Reads the files in which sentence-transformers says how a network's output becomes a result."""

import re
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, PositiveInt, RootModel, ValidationError

from lucebox.checkpoint.packed import assemble
from lucebox.checkpoint.safetensors import arrays_in
from lucebox.checkpoint.shards import CONFIG_FILE, SINGLE_FILE
from lucebox.checkpoint.storage import Storage
from lucebox.engine import Tensor
from lucebox.errors import CheckpointError, first_problem

MODULES_FILE = "modules.json"
SETTINGS_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")
MODULE_FOLDER = r"\d+_\w+"  # Such a name cannot lead out of the model's folder.
MODULE_FILE = re.compile(rf"{MODULE_FOLDER}/({re.escape(CONFIG_FILE)}|{re.escape(SINGLE_FILE)})")
MAX_MODULES_BYTES = 1 << 20

ConfigT = TypeVar("ConfigT", bound=BaseModel)


class _ModuleEntry(BaseModel):
    type: str
    path: str = ""


class SentenceSettings(BaseModel):
    max_seq_length: PositiveInt | None = None
    model_max_length: float | None = None  # The tokenizer's own limit is 1e30 if it has none.
    do_lower_case: bool = False
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class Module(NamedTuple):
    """One stage after the network, such as Pooling or Dense."""

    kind: str
    folder: Path
    storage: Storage

    def config(self, config_type: type[ConfigT]) -> ConfigT:
        path = self.folder / CONFIG_FILE
        return _validated(config_type, self.storage.read_json(path), path)

    def tensors(self) -> dict[str, Tensor]:
        path = self.folder / SINGLE_FILE
        if not self.storage.exists(path):
            raise CheckpointError(f"{path} is missing (pickled weights are never read)")
        return assemble(dict(arrays_in(path, self.storage)), {}).tensors


class SentenceFiles(NamedTuple):
    modules: tuple[Module, ...] = ()
    settings: SentenceSettings = SentenceSettings()

    def module(self, kind: str) -> Module | None:
        return next((module for module in self.modules if module.kind == kind), None)


def sentence_file_names(names: list[str]) -> list[str]:
    """Returns those of a folder's files that `read_sentence_files` may need."""
    own = (MODULES_FILE, *SETTINGS_FILES)
    return [name for name in names if name in own or MODULE_FILE.fullmatch(name)]


def read_sentence_files(folder: Path, storage: Storage) -> SentenceFiles:
    tokenizer_config = storage.read_json(folder / "tokenizer_config.json", optional=True)
    fields = {"model_max_length": tokenizer_config.get("model_max_length")}
    for name in SETTINGS_FILES:
        fields |= storage.read_json(folder / name, optional=True)
    settings = _validated(SentenceSettings, fields, folder)
    return SentenceFiles(_read_modules(folder, storage), settings)


def _read_modules(folder: Path, storage: Storage) -> tuple[Module, ...]:
    path = folder / MODULES_FILE
    if not storage.exists(path):
        return ()
    try:
        text = storage.read(path, 0, MAX_MODULES_BYTES).removeprefix(BOM_UTF8)
        entries = RootModel[list[_ModuleEntry]].model_validate_json(text).root
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        raise CheckpointError(f"{path}: {first_problem(error).message}") from None

    modules = []
    for entry in entries:
        kind = entry.type.rpartition(".")[2]
        if kind == "Transformer" and not entry.path:
            continue
        if not re.fullmatch(f"({MODULE_FOLDER})?", entry.path):
            raise CheckpointError(f"{path}: '{entry.path:.80}' is not the folder of a module")
        modules.append(Module(kind, folder / entry.path, storage))
    return tuple(modules)


def _validated(config_type: type[ConfigT], fields: dict[str, Any], source: Path) -> ConfigT:
    try:
        return config_type.model_validate(fields)
    except ValidationError as error:
        field, complaint = first_problem(error)
        raise CheckpointError(f"{source}: {field}: {complaint}") from None
