"""The frequencies of rotary position embeddings."""

import math

import numpy as np
from numpy.typing import NDArray

from lucebox.checkpoint import Checkpoint
from lucebox.models.config import RopeConfig

DIVISORS = "rope_freqs.weight"  # GGUF stores the outcome of Llama 3's scaling, not its settings


def frequencies(
    checkpoint: Checkpoint, rope: RopeConfig, head_dim: int, divisors: bool
) -> tuple[NDArray[np.float32], float]:
    """With the scale of their cosines and sines. They are in single precision, as in transformers:
    far positions magnify any difference."""
    width = head_dim if rope.rope_type == "proportional" else rope.turning(head_dim)
    if width % 2 or not 0 < width <= head_dim:
        raise checkpoint.error(f"RoPE cannot turn {width} of {head_dim} dimensions")
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    plain = np.reciprocal((rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32))
    if divisors and checkpoint.has(DIVISORS):
        plain /= checkpoint.tensor(DIVISORS, width // 2).to_array()
    match rope.rope_type:
        case "default":
            return plain, 1
        case "linear":
            return np.asarray(plain / rope.factor, np.float32), 1
        case "proportional":  # pairs span the whole head, but the slow ones stand still
            plain[rope.turning(head_dim) // 2 :] = 0
            return np.asarray(plain / rope.factor, np.float32), 1
        case "llama3":
            return _llama3(plain, rope), 1
        case "yarn" if rope.rope_theta > 1:
            return _yarn(plain, rope), rope.attention_factor or 1 + max(
                0, math.log(rope.factor)
            ) / 10
    raise checkpoint.error(f"RoPE scaling of type '{rope.rope_type}' is not supported")


def _yarn(plain: NDArray[np.float32], rope: RopeConfig) -> NDArray[np.float32]:
    """As `_llama3`, but blended by a wave's index and not by its length."""

    def index_with(turns: float) -> float:
        slowness = rope.original_max_position_embeddings / (2 * math.pi * turns)
        return len(plain) * math.log(slowness, rope.rope_theta)

    low = max(math.floor(index_with(rope.beta_fast)), 0)
    high = min(math.ceil(index_with(rope.beta_slow)), 2 * len(plain) - 1)
    stretched = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
    return np.asarray(plain * (1 - stretched + stretched / rope.factor), np.float32)


def _llama3(plain: NDArray[np.float32], rope: RopeConfig) -> NDArray[np.float32]:
    """Slow waves are stretched by `factor`, fast ones are kept, and those between are blended."""
    turns = rope.original_max_position_embeddings * plain / (2 * np.pi)
    kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return np.asarray(plain * (kept + (1 - kept) / rope.factor), np.float32)
