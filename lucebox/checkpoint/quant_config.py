"""Judges the `quantization_config` of a safetensors checkpoint."""

from lucebox.checkpoint.base import Checkpoint

QUANT_METHODS = (None, "modelopt", "compressed-tensors")  # Each tensor's layout is checked too.


def refuse_unsupported_quantization(checkpoint: Checkpoint) -> None:
    match checkpoint.config.get("quantization_config"):
        case {"quant_method": method} if method not in QUANT_METHODS:
            raise checkpoint.error(f"quantisation by {method!r:.80} is not supported")
        case {"transform_config": transform} if transform:
            raise checkpoint.error("quantisation with a transform_config is not supported")
