"""What a model family tells the readers about its tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lucebox.checkpoint.pre_tokenizers import PreTokenizer


@dataclass(frozen=True)
class TokenizerRules:
    """What a family's files leave unsaid about its tokenizer."""

    # These end a turn, though a checkpoint often declares only one of them.
    end_tokens: tuple[str, ...] = ()
    # The keys are values of `tokenizer.ggml.pre`.
    gguf_pre_tokenizers: Mapping[str, PreTokenizer] = field(default_factory=dict)
    # Each value of `tokenizer.ggml.model` maps to metadata that overrides the file's own.
    gguf_models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __or__(self, other: "TokenizerRules") -> "TokenizerRules":
        return TokenizerRules(
            end_tokens=self.end_tokens + other.end_tokens,
            gguf_pre_tokenizers={**self.gguf_pre_tokenizers, **other.gguf_pre_tokenizers},
            gguf_models={**self.gguf_models, **other.gguf_models},
        )
