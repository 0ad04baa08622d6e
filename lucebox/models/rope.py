"""The frequencies of rotary position embeddings."""

import numpy as np
from numpy.typing import NDArray

from lucebox.checkpoint import Checkpoint
from lucebox.models.config import RopeConfig

DIVISORS = "rope_freqs.weight"  # GGUF stores the outcome of Llama 3's scaling, not its settings


def frequencies(checkpoint: Checkpoint, rope: RopeConfig, head_dim: int) -> NDArray[np.float32]:
    """In single precision, as in transformers: far positions magnify any difference."""
    if rope.partial_rotary_factor != 1 or rope.rotary_dim not in (None, head_dim):
        raise checkpoint.error("RoPE on part of a head is not supported")
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    plain = np.reciprocal((rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32))
    if checkpoint.has(DIVISORS):
        plain /= checkpoint.tensor(DIVISORS, head_dim // 2).to_array()
    match rope.rope_type:
        case "default":
            return plain
        case "linear":
            return np.asarray(plain / rope.factor, np.float32)
        case "llama3":
            return _llama3(plain, rope)
    raise checkpoint.error(f"RoPE scaling of type '{rope.rope_type}' is not supported")


def _llama3(plain: NDArray[np.float32], rope: RopeConfig) -> NDArray[np.float32]:
    """Slow waves are stretched by `factor`, fast ones are kept, and those between are blended."""
    turns = rope.original_max_position_embeddings * plain / (2 * np.pi)
    kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return np.asarray(plain * (kept + (1 - kept) / rope.factor), np.float32)
