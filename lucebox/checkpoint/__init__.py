"""Reads safetensors or GGUF into one form: a config, named tensors and a tokenizer.

Names follow transformers, so that an architecture reads the same whichever format it came in.
"""

from pathlib import Path

from lucebox.checkpoint.base import Checkpoint
from lucebox.checkpoint.gguf import open_gguf
from lucebox.checkpoint.safetensors import open_safetensors
from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.errors import CheckpointError

__all__ = ["Checkpoint", "Tokenizer", "open_checkpoint"]


def open_checkpoint(path: Path, name: str | None = None, *, mtp: bool = False) -> Checkpoint:
    """Opens a safetensors folder or a GGUF file. Only headers are read.

    Without `mtp`, a multi-token prediction head is treated as if it were not there.
    """
    try:
        if path.is_dir():
            return open_safetensors(path, name or path.name, mtp)
        return open_gguf(path, mtp)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or path}: {error.strerror}") from None
