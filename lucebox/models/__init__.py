"""Architectures. Each describes its forward pass once; the engine knows none of them."""

from collections.abc import Callable

from lucebox.checkpoint import Checkpoint
from lucebox.models import llama, smollm3
from lucebox.models.blocks import Network

__all__ = ["Network", "describe"]

ARCHITECTURES: dict[str, Callable[[Checkpoint], Network]] = {
    "llama": llama.describe,
    "smollm3": smollm3.describe,
}


def describe(checkpoint: Checkpoint) -> Network:
    architecture = str(checkpoint.config.get("model_type"))
    if architecture not in ARCHITECTURES:
        raise checkpoint.error(
            f"the architecture '{architecture}' is not supported ({', '.join(ARCHITECTURES)} are)"
        )
    network = ARCHITECTURES[architecture](checkpoint)
    network.refuse_unused_tensors()
    return network
