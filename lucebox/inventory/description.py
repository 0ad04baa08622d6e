"""What clients are told of a model, whether or not it is loaded."""

from enum import StrEnum
from typing import NamedTuple


class Ability(StrEnum):
    COMPLETION = "completion"
    TOOLS = "tools"
    THINKING = "thinking"
    VISION = "vision"
    INFILL = "infill"
    EMBEDDING = "embedding"
    RERANK = "rerank"


class Description(NamedTuple):
    abilities: tuple[Ability, ...]  # The first is its kind: completion, embedding or rerank.
    context: int
    width: int  # of an embedding model's vectors, or else of the hidden state
    architecture: str  # transformers' `model_type`
    format: str  # safetensors or gguf
    weight_type: str  # the commonest, as it is loaded
    parameters: int
    size: int  # the bytes of the checkpoint's files
    modified: float  # when they last changed
    digest: str  # 64 hex digits that change with those files

    @property
    def kind(self) -> Ability:
        return self.abilities[0]
