"""DFlash2: DFlash with convolutions along the block, and a selector that links its positions.

DFlash drafts each position without knowing the token before it. The selector scores each of a
position's best candidates after each of the position before, so that a path reads as one text.
"""

from typing import Self

import numpy as np
from pydantic import Field, model_validator

from lucebox.engine import MAX_TOP, Tensor, Value
from lucebox.models import blocks
from lucebox.models.config import PositiveSize
from lucebox.models.drafters.dflash import DFlash
from lucebox.models.drafters.dflash_config import DFlashConfig

SELECTOR = "candidate_selector"
# Each attention and each MLP has a convolution on either side.
BEFORE = 0
AFTER = 1
SIDES = 2


class DFlash2Config(DFlashConfig):
    conv_kernel_size: int = Field(ge=1, le=8)
    conv_group_size: PositiveSize
    selector_rank: PositiveSize
    selector_top_k: int = Field(ge=1, le=MAX_TOP)

    @property
    def conv_taps(self) -> int:
        """This many taps of one convolution depend on the input. A group's channels share them."""
        return self.conv_kernel_size * self.hidden_size // self.conv_group_size

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.hidden_size % self.conv_group_size:
            raise ValueError("hidden_size must be a multiple of conv_group_size")
        return self


class DFlash2(DFlash):
    """Its pass returns vectors, and not tokens.

    A mask's vector has its `selector_top_k` candidates, and then their scores after each candidate
    of the position before. The first mask follows the root alone, so its scores repeat.
    """

    config: DFlash2Config
    config_type = DFlash2Config
    fixed = DFlash.fixed | {"architectures": ["DFlash2DraftModel"]}

    def layer(self, x: Value, index: int, prefix: str) -> None:
        conv = f"{prefix}.attention_conv"
        h = self.norm(x, f"{prefix}.input_layernorm")
        taps = self._taps(h, conv)
        h = self.attention(self._convolve(h, taps, conv, BEFORE), index, f"{prefix}.self_attn")
        h = self.linear(h, f"{prefix}.self_attn.o_proj", x.width)
        self.graph.add(x, self._convolve(h, taps, conv, AFTER))

        conv = f"{prefix}.mlp_conv"
        h = self.norm(x, f"{prefix}.post_attention_layernorm")
        taps = self._taps(h, conv)
        h = self._convolve(h, taps, conv, BEFORE)
        h = blocks.mlp(self, h, f"{prefix}.mlp", self.config.intermediate_size)
        self.graph.add(x, self._convolve(h, taps, conv, AFTER))

    def _taps(self, x: Value, prefix: str) -> Value:
        """Returns what the convolutions on both sides add to their fixed taps."""
        return self.linear(x, f"{prefix}.kernel_projection", SIDES * self.config.conv_taps)

    def _convolve(self, x: Value, taps: Value, prefix: str, side: int) -> Value:
        config = self.config
        size = config.conv_kernel_size
        bases = self.tensor(f"{prefix}.base_kernel", SIDES, size, x.width)
        rows = range(side * size, (side + 1) * size)
        base = Tensor.gathered(f"{bases.name} part {side}", [(bases, rows)]).mapped(np.ravel)
        own_taps = self.graph.slice(taps, side * config.conv_taps, config.conv_taps)
        return self.graph.dynamic_conv(x, own_taps, base)

    def _end_pass(self, hidden: Value) -> int:
        rank = self.config.selector_rank
        shape = (self.target.config.vocab_size, rank)
        scores = self.graph.pair_scores(
            self.graph.top_k(self.logits(hidden), self.config.selector_top_k),
            self.linear(hidden, f"{SELECTOR}.hidden_projection", rank),
            self.weight(f"{SELECTOR}.predecessor_codebook", *shape),
            self.weight(f"{SELECTOR}.successor_codebook", *shape),
        )
        return self.graph.output(scores)
