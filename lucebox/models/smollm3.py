"""SmolLM3: Llama, with no position embedding in every fourth layer."""

from pydantic import PositiveInt

from lucebox.models.config import DecoderConfig
from lucebox.models.family import Family
from lucebox.models.llama import LlamaLike


class Config(DecoderConfig):
    no_rope_layers: tuple[bool, ...] = ()  # despite the name, true where RoPE is used
    no_rope_layer_interval: PositiveInt = 4  # GGUF has neither key


class SmolLM3(LlamaLike[Config]):
    config_type = Config

    def uses_rope(self, index: int) -> bool:
        if index < len(self.config.no_rope_layers):
            return self.config.no_rope_layers[index]
        return (index + 1) % self.config.no_rope_layer_interval != 0


SMOLLM3 = Family(("smollm3",), SmolLM3)
