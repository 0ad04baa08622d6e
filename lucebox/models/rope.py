"""Rotary position embeddings (RoPE): their frequencies, and the op that applies them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Axis, Graph, Value
from lucebox.models.config import RopeConfig

# GGUF stores the outcome of some scalings, such as Llama 3's, as a divisor for each frequency.
FREQ_FACTORS = "rope_freqs.weight"
MIN_YARN_RAMP = 0.001  # transformers widens an empty ramp to this, to avoid dividing by zero.


@dataclass(frozen=True)
class Rope:
    """Rotates queries or keys by their rows' positions."""

    graph: Graph
    angles: Value
    head_dim: int
    interleaved: bool

    def __call__(self, x: Value) -> Value:
        """Rotates `x` in place, and returns it."""
        self.graph.rope(x, self.angles, self.head_dim, self.interleaved)
        return x


class RopeFrequencies(NamedTuple):
    inv_freq: NDArray[np.float32]
    attention_factor: float = 1  # This scales the cosines and sines.


def rope_frequencies(
    checkpoint: Checkpoint, config: RopeConfig, head_dim: int, use_freq_factors: bool
) -> RopeFrequencies:
    """Computes the frequency of each pair of dimensions.

    The result is in single precision, as in transformers, since far positions magnify any
    difference.
    """
    rotary_dim = config.rotary_dim_for(head_dim)
    width = head_dim if config.rope_type == "proportional" else rotary_dim
    if width % 2 or not 0 < width <= head_dim:
        raise checkpoint.error(f"RoPE cannot rotate {width} of {head_dim} dimensions")
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    inv_freq = np.reciprocal((config.rope_theta ** exponents.astype(np.float64)).astype(np.float32))
    if use_freq_factors and checkpoint.has(FREQ_FACTORS):
        inv_freq /= checkpoint.tensor(FREQ_FACTORS, width // 2).to_array()
    match config.rope_type:
        case "default":
            return RopeFrequencies(inv_freq)
        case "linear":
            return RopeFrequencies(np.asarray(inv_freq / config.factor, np.float32))
        case "proportional":  # The pairs span the whole head, but the slow ones do not rotate.
            inv_freq[rotary_dim // 2 :] = 0
            return RopeFrequencies(np.asarray(inv_freq / config.factor, np.float32))
        case "llama3":
            return _llama3_scaling(inv_freq, config)
        case "yarn" if config.rope_theta > 1:
            return _yarn_scaling(inv_freq, config)
    raise checkpoint.error(f"RoPE scaling of type '{config.rope_type}' is not supported")


def mrope_axes(checkpoint: Checkpoint, sections: tuple[int, ...], n_pairs: int) -> list[Axis]:
    """Deals the pairs out to the axes in turn. Time takes those beyond an axis's section."""
    if len(sections) < len(Axis):
        raise checkpoint.error(f"mrope_section needs {len(Axis)} numbers, but is {list(sections)}")
    turns = (divmod(pair, len(Axis)) for pair in range(n_pairs))
    return [Axis(axis) if turn < sections[axis] else Axis.TIME for turn, axis in turns]


def _llama3_scaling(inv_freq: NDArray[np.float32], config: RopeConfig) -> RopeFrequencies:
    """Divides low frequencies by `factor`, keeps high ones, and blends those between."""
    rotations = config.original_max_position_embeddings * inv_freq / (2 * np.pi)
    kept = np.interp(rotations, [config.low_freq_factor, config.high_freq_factor], [0, 1])
    return RopeFrequencies(np.asarray(inv_freq * (kept + (1 - kept) / config.factor), np.float32))


def _yarn_scaling(inv_freq: NDArray[np.float32], config: RopeConfig) -> RopeFrequencies:
    """Divides low frequencies by `factor`, keeps high ones, and blends by a pair's index."""
    n_pairs = len(inv_freq)

    def pair_index(rotations: float) -> float:
        """Returns the index of the pair that rotates so often within the original context."""
        positions_per_radian = config.original_max_position_embeddings / (2 * math.pi * rotations)
        return n_pairs * math.log(positions_per_radian, config.rope_theta)

    low = pair_index(config.beta_fast)
    high = pair_index(config.beta_slow)
    if config.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * n_pairs - 1)
    ramp = np.clip((np.arange(n_pairs) - low) / (high - low or MIN_YARN_RAMP), 0, 1)
    scaled = np.asarray(inv_freq * (1 - ramp + ramp / config.factor), np.float32)
    return RopeFrequencies(scaled, config.attention_factor or _yarn_attention_factor(config))


def _yarn_attention_factor(config: RopeConfig) -> float:
    slope = max(0, math.log(config.factor)) / 10
    if config.mscale and config.mscale_all_dim:
        return (1 + slope * config.mscale) / (1 + slope * config.mscale_all_dim)
    return 1 + slope
