"""Reads safetensors or GGUF into one form: a config, named tensors and a tokenizer.

Names follow transformers, so that a model's code is the same for both formats. This package knows
no model family: `lucebox.models.open_checkpoint` passes in the conventions of all of them.
"""

from pathlib import Path

from lucebox.checkpoint.base import Checkpoint, architecture_of
from lucebox.checkpoint.conventions import Conventions, Layout
from lucebox.checkpoint.gguf import open_gguf
from lucebox.checkpoint.safetensors import open_safetensors
from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.checkpoint.tokenizer_rules import TokenizerRules
from lucebox.errors import CheckpointError

__all__ = [
    "Checkpoint",
    "Conventions",
    "Layout",
    "Tokenizer",
    "TokenizerRules",
    "architecture_of",
    "read_checkpoint",
]


def read_checkpoint(
    path: Path, name: str | None, conventions: Conventions, *, mtp: bool
) -> Checkpoint:
    """Reads the headers of a safetensors folder or a GGUF file, and none of the weights."""
    try:
        if path.is_dir():
            return open_safetensors(path, name or path.name, conventions, mtp)
        return open_gguf(path, conventions, mtp)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or path}: {error.strerror}") from None
