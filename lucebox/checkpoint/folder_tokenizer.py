"""Loads the tokenizer from a folder in the layout that transformers saves."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lucebox.checkpoint.abridged import abridged_definition
from lucebox.checkpoint.json_files import read_json, read_text
from lucebox.checkpoint.sentencepiece_file import convert_sentencepiece
from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.errors import CheckpointError

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model")  # The first that exists is read.


def tokenizer_from_folder(
    folder: Path,
    config: dict[str, Any],
    *,
    prefers_processor_template: bool = False,
    is_abridged: bool = False,
) -> Tokenizer:
    tokenizer_config = read_json(folder / "tokenizer_config.json", optional=True)
    generation_config = read_json(folder / "generation_config.json", optional=True)
    special_tokens = read_json(folder / "special_tokens_map.json", optional=True)
    named_tokens = _named_tokens(special_tokens | tokenizer_config)
    path = _tokenizer_path(folder)
    definition = _read_bytes(path)
    if path.suffix == ".model":
        added_tokens = read_json(folder / "added_tokens.json", optional=True)
        model = convert_sentencepiece(path, definition, tokenizer_config, added_tokens)
        definition = model.definition
        named_tokens = model.named_tokens | named_tokens
    stop_tokens = _eos_token_ids(config) + _eos_token_ids(generation_config)
    if is_abridged:
        definition = abridged_definition(definition)
        stop_tokens = []  # These are ids in the whole vocabulary.
    configured = tokenizer_config.get("chat_template")
    if prefers_processor_template or not configured:
        configured = _processor_template(folder) or configured
    return Tokenizer(
        path,
        definition,
        templates=_chat_templates(folder, configured),
        named_tokens=named_tokens,
        stop_tokens=stop_tokens,
    )


def _tokenizer_path(folder: Path) -> Path:
    for name in VOCABULARY_FILES:
        if (folder / name).exists():
            return folder / name
    advice = "there is no such file, nor a tokenizer.model"
    if (folder / "tekken.json").exists():
        advice += "; tekken.json is not read, so use a GGUF file of the model"
    raise CheckpointError(f"cannot read {folder / VOCABULARY_FILES[0]}: {advice}")


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def _named_tokens(tokenizer_config: dict[str, Any]) -> dict[str, str]:
    named_tokens = {}
    for key, value in tokenizer_config.items():
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            named_tokens[key] = text
    return named_tokens


def _eos_token_ids(config: dict[str, Any]) -> list[int]:
    value = config.get("eos_token_id")
    tokens = value if isinstance(value, list) else [value]
    return [token for token in tokens if isinstance(token, int)]


def _processor_template(folder: Path) -> object:
    """A damaged file counts as none, since a model's own template never stops the start."""
    with suppress(CheckpointError):
        return read_json(folder / "chat_template.json").get("chat_template")
    return None


def _chat_templates(folder: Path, configured: object) -> dict[str, str]:
    path = folder / "chat_template.jinja"
    if path.exists():
        return {"default": read_text(path)}
    if isinstance(configured, list):
        entries = [entry for entry in configured if isinstance(entry, dict)]
        return {str(entry.get("name")): str(entry.get("template")) for entry in entries}
    return {"default": configured} if isinstance(configured, str) else {}
