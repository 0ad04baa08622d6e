"""The tower of Gemma 4 12B, which has no layers: one matrix embeds a token's pixels."""

import numpy as np
from PIL import Image

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Value
from lucebox.models.config import PositiveSize
from lucebox.models.vision.config import CHANNELS
from lucebox.models.vision.gemma import GemmaPatchConfig, GemmaTower
from lucebox.models.vision.tower import RunPass, Vectors
from lucebox.pictures import Size

LAYER_NORM_EPSILON = 1e-5  # This is PyTorch's default. The config's is for the RMSNorm only.

EMBEDDER = "vision_embedder"
GGUF_NAMES = {
    r"^v\.patch_norm\.([12])": rf"{EMBEDDER}.patch_ln\1",
    r"^v\.patch_norm\.3": f"{EMBEDDER}.pos_norm",
    r"^v\.patch_embd": f"{EMBEDDER}.patch_dense",
    r"^v\.position_embd\.weight": f"{EMBEDDER}.pos_embedding",
}


class GemmaUnifiedConfig(GemmaPatchConfig):
    json_keys = GemmaPatchConfig.json_keys | {"hidden_size": "vision_config.mm_embed_dim"}

    hidden_size: PositiveSize = 3840


class GemmaUnifiedTower(GemmaTower):
    model_types = ("gemma4unified",)
    projector_types = ("gemma4uv",)

    def __init__(self, checkpoint: Checkpoint, max_tokens: int | None) -> None:
        self.config = GemmaUnifiedConfig.read(checkpoint)
        super().__init__(checkpoint, max_tokens, GGUF_NAMES)
        self.is_bidirectional = self.asks_for_whole_images(by_default=True)
        self.max_patches = self.max_tokens
        self.open_position_tables(
            f"{EMBEDDER}.pos_embedding", self.max_tokens, interleaved=checkpoint.format != "gguf"
        )
        self._pass = self.end_pass(self.project(self._embedder()))
        self.refuse_unused_tensors()

    def encode(self, image: Image.Image, run: RunPass) -> Vectors:
        grid = self.token_grid(Size(*image.size))
        patches = self.patches(image, grid, self.config.token_size)
        return run(self._pass, grid, np.hstack([patches, self.position_embeddings(grid)]))

    def _embedder(self) -> Value:
        """Its input is a token's pixels, followed by the embedding of that token's position."""
        pixels = self.graph.input(CHANNELS * self.config.token_size**2)
        x = self.layer_norm(pixels, f"{EMBEDDER}.patch_ln1", LAYER_NORM_EPSILON)
        x = self.biased_linear(x, f"{EMBEDDER}.patch_dense", self.config.hidden_size)
        x = self.layer_norm(x, f"{EMBEDDER}.patch_ln2", LAYER_NORM_EPSILON)
        self.graph.add_input(x, pixels.width)
        return self.layer_norm(x, f"{EMBEDDER}.pos_norm", LAYER_NORM_EPSILON)
