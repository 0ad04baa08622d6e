"""Finds the models that Ollama has pulled. A manifest names each one's GGUF file by its hash."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from lucebox.checkpoint.json_files import read_json
from lucebox.console import warn_once
from lucebox.errors import CheckpointError
from lucebox.settings import read_environment

# Ollama's installer for Linux runs it as a user of its own, who keeps the models here.
SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
# These parts of a name may be left out.
DEFAULT_PARTS = re.compile(r"^registry\.ollama\.ai/|(?<![^/])library/|:latest$", re.IGNORECASE)
LIBRARY_NAME = re.compile(r"(?!.*\.(gguf|safetensors)$)\w[\w.-]*(:[\w.-]+)?")
LAYER_TYPE = "application/vnd.ollama.image."
# This maps the sampling parameters to their names under GGUF's `general.sampling`.
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "presence_penalty": "presence_penalty",
}


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern=r"^sha256[:-][0-9a-f]{64}$")


class _Manifest(BaseModel):
    layers: list[_Layer]


class OllamaModel(NamedTuple):
    name: str
    blobs: dict[str, Path]  # The keys are the kinds of layer, such as model and params.

    def weights(self) -> Path:
        if "model" not in self.blobs:
            raise CheckpointError(f"Ollama's {self.name} has no GGUF file on this machine")
        if "adapter" in self.blobs:
            raise CheckpointError(
                f"Ollama's {self.name} has a LoRA adapter, which is not supported"
            )
        if "system" in self.blobs:
            warn_once(f"the system prompt of Ollama's {self.name} is not used: clients send theirs")
        return self.blobs["model"]

    def tower(self) -> Path:
        """Older models have a layer for it, and newer ones keep it in their own file."""
        return self.blobs.get("projector") or self.weights()

    def sampling(self) -> dict[str, Any]:
        params = read_json(self.blobs["params"]) if "params" in self.blobs else {}
        return {new: params[old] for old, new in SAMPLING_KEYS.items() if old in params}


def stores() -> list[Path]:
    environment = read_environment()
    if "ollama_models" in environment.model_fields_set:
        return [environment.ollama_models.expanduser()]
    return [environment.ollama_models.expanduser(), SERVICE_STORE]


def find_by_name(name: str) -> OllamaModel | None:
    for store in stores():
        for own_name, manifest in manifests(store):
            if bare_name(own_name) == bare_name(name):
                return read_model(own_name, manifest)
    return None


def find_by_blob(blob: Path, name: str | None) -> OllamaModel | None:
    """Several models may share a blob, each with its own parameters. `name` tells them apart."""
    if blob.parent.name != "blobs":
        return None
    owners = []
    for own_name, manifest in manifests(blob.parent.parent):
        with suppress(CheckpointError):  # Another model's damage is no reason to refuse this one.
            model = read_model(own_name, manifest)
            if model.blobs.get("model") == blob:
                owners.append(model)
    # A name with a size in it, such as qwen3:8b, tells more than qwen3:latest.
    return min(
        owners, key=lambda model: (model.name != name, model.name.endswith(":latest")), default=None
    )


def manifests(store: Path) -> Iterator[tuple[str, Path]]:
    """Yields each model's name, as `ollama list` shows it, and its manifest."""
    with suppress(OSError):
        for path in sorted(store.glob("manifests/*/*/*/*")):
            host, namespace, model, tag = path.parts[-4:]
            yield f"{DEFAULT_PARTS.sub('', f'{host}/{namespace}/{model}')}:{tag}", path


def bare_name(name: str) -> str:
    """Returns what all spellings of a model's name have in common."""
    return DEFAULT_PARTS.sub("", name).lower()


def read_model(name: str, manifest: Path) -> OllamaModel:
    try:
        layers = _Manifest.model_validate(read_json(manifest)).layers
    except ValidationError:
        raise CheckpointError(f"{manifest} is damaged: run `ollama pull {name}`") from None
    folder = manifest.parents[4] / "blobs"
    blobs = {
        layer.media_type.removeprefix(LAYER_TYPE): folder / layer.digest.replace(":", "-")
        for layer in layers
    }
    return OllamaModel(name, blobs)
