"""The language model of SmolVLM and Idefics3, which is a Llama."""

from lucebox.checkpoint import Layout
from lucebox.models.config import NonNegativeSize, PositiveSize
from lucebox.models.family import Family
from lucebox.models.llama import LlamaConfig, LlamaLike


class SmolVlmConfig(LlamaConfig):
    """transformers leaves out of a nested config whatever equals Llama's default."""

    hidden_size: PositiveSize = 4096
    intermediate_size: NonNegativeSize = 11008
    num_hidden_layers: PositiveSize = 32
    num_attention_heads: PositiveSize = 32
    vocab_size: PositiveSize = 32000


class SmolVlm(LlamaLike[SmolVlmConfig]):
    config_type = SmolVlmConfig


SMOLVLM = Family(
    architectures=("idefics3", "smolvlm"),  # In GGUF it is `llama`.
    network=SmolVlm,
    layout=Layout(
        safetensors_renames={r"^model\.text_model\.": "model."}, prefers_processor_template=True
    ),
    prefers_f32_cache=True,
)
