"""SmolLM3: Llama, with no position embedding in every fourth layer."""

from pydantic import PositiveInt

from lucebox.checkpoint import Checkpoint
from lucebox.models import llama
from lucebox.models.blocks import Network
from lucebox.models.config import DecoderConfig


class Config(DecoderConfig):
    no_rope_layers: tuple[bool, ...] = ()  # despite the name, true where RoPE is used
    no_rope_layer_interval: PositiveInt = 4  # GGUF has neither key

    def uses_rope(self, layer: int) -> bool:
        if layer < len(self.no_rope_layers):
            return self.no_rope_layers[layer]
        return (layer + 1) % self.no_rope_layer_interval != 0


def describe(checkpoint: Checkpoint) -> Network:
    config = Config.read(checkpoint, **llama.FIXED, use_sliding_window=False)
    return llama.decoder(checkpoint, config, config.uses_rope)
