"""What the readers must be told about model families, since this package knows none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Layout:
    """How one family's files depart from the names that all decoder models share.

    Every table maps a name in the file to the name that transformers uses. A GGUF tensor's name
    is either whole, or a module's name whose `.weight` or `.bias` carries over.
    """

    # If any are listed, a GGUF file of another architecture is refused when it is opened.
    gguf_architectures: tuple[str, ...] = ()
    # GGUF keys are written without the architecture's name that precedes them in the file.
    gguf_config_keys: Mapping[str, str] = field(default_factory=dict)
    gguf_rope_keys: Mapping[str, str] = field(default_factory=dict)  # These go in RoPE's settings.
    # These config entries hold for every GGUF file of the family, unless a key says otherwise.
    gguf_implied_config: Mapping[str, Any] = field(default_factory=dict)
    # This takes a file's keys, and returns the config entries that no single key holds.
    derive_gguf_config: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None
    gguf_global_names: Mapping[str, str] = field(default_factory=dict)
    gguf_layer_names: Mapping[str, str] = field(default_factory=dict)  # These follow `blk.N.`.
    gguf_mtp_names: Mapping[str, str] = field(default_factory=dict)  # These are in the last block.
    # The keys are regular expressions, which are applied in order.
    safetensors_renames: Mapping[str, str] = field(default_factory=dict)
    # The tokenizer's template may be the base model's, which knows no images.
    prefers_processor_template: bool = False


@dataclass(frozen=True)
class Conventions:
    # This takes a config, which for a GGUF file holds only `model_type` at that point.
    layout_for: Callable[[Mapping[str, Any]], Layout]
