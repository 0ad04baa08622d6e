"""SmolLM3: Llama, with no position embedding in every fourth layer."""

from pydantic import PositiveInt

from lucebox.models.family import Family
from lucebox.models.llama import LLAMA, LlamaConfig, LlamaLike


class SmolLM3Config(LlamaConfig):
    no_rope_layers: tuple[bool, ...] = ()  # Despite the name, an entry is true where RoPE is used.
    no_rope_layer_interval: PositiveInt = 4  # GGUF has neither key, and relies on this default.


class SmolLM3(LlamaLike[SmolLM3Config]):
    config_type = SmolLM3Config

    def uses_rope(self, index: int) -> bool:
        if index < len(self.config.no_rope_layers):
            return self.config.no_rope_layers[index]
        return (index + 1) % self.config.no_rope_layer_interval != 0


SMOLLM3 = Family(
    architectures=("smollm3",),
    network=SmolLM3,
    layout=LLAMA.layout,
)
