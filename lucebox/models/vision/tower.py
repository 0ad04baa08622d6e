"""The interface of a vision tower, which turns an image into embeddings for a language model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Activation, Value
from lucebox.models.encoder import Encoder
from lucebox.models.vision.tensors import padded_columns, padded_rows
from lucebox.pictures import Size

MAX_PATCHES = 65535  # A GPU's step has no more rows.

Vectors = NDArray[np.float32]  # one in each row


class Grid(NamedTuple):
    """Patches or tokens that follow each other, one row of the image after another."""

    rows: int
    columns: int

    @property
    def cells(self) -> int:
        return self.rows * self.columns


# This runs a pass of the tower's graph on a grid, with an input vector for each cell, and returns
# an output vector for each. If the pass attends, RoPE finds a cell's place on the axes Y and X.
RunPass = Callable[[int, Grid, Vectors], Vectors]


def join_blocks(cells: NDArray[np.float32], side: int) -> Vectors:
    """Returns a vector for each square block of an array of rows, columns and channels.

    Blocks go in raster order, as do the cells in one. Cells past the last block are dropped.
    """
    rows = cells.shape[0] // side
    columns = cells.shape[1] // side
    blocks = cells[: rows * side, : columns * side].reshape(rows, side, columns, side, -1)
    return blocks.swapaxes(1, 2).reshape(rows * columns, -1)


def cut_patches(pixels: NDArray[np.float32], side: int) -> Vectors:
    """Does what `join_blocks` does, but with each channel in turn, as a kernel has them."""
    channels = np.split(pixels, pixels.shape[-1], axis=-1)
    return np.hstack([join_blocks(channel, side) for channel in channels])


class Tower(Encoder, ABC):
    """Builds its graph when it is made, and reads no weight until it encodes."""

    model_types: ClassVar[tuple[str, ...]]  # These are `Checkpoint.architecture` in safetensors.
    projector_types: ClassVar[tuple[str, ...]]  # GGUF knows it by these.
    text_architectures: tuple[str, ...]  # It serves language models of these.

    marker: ClassVar[str]  # The model's chat template writes this for an image.
    row_token: ClassVar[str]  # A row that takes an embedding has this token besides.
    # The rows of a grid see each other, so one step of the language model must hold them all.
    is_bidirectional = False

    hidden_size: int  # of the language model
    # An embedding has this many further parts, which are added after the model's first layers.
    deepstack_count = 0
    max_patches: int  # in one run of a pass
    max_tokens: int  # embeddings of one image

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, max_tokens: int | None) -> None:
        """`checkpoint` is as `read_tower` gives it. Without `max_tokens`, its default holds."""
        super().__init__(checkpoint)

    @property
    def embedding_width(self) -> int:
        return self.hidden_size * (1 + self.deepstack_count)

    @abstractmethod
    def layout(self, size: Size) -> list[str | Grid]:
        """Returns what replaces the marker in a prompt: text, and grids of embeddings.

        Raises a RequestError for a size that the tower cannot take.
        """

    @abstractmethod
    def encode(self, image: Image.Image, run: RunPass) -> Vectors:
        """Returns the embeddings of an RGB image, for all the grids of its layout in order."""

    def end_pass(self, x: Value) -> int:
        """Every row is an output, so selecting any earlier would only take further buffers."""
        return self.graph.output(self.graph.select(x))

    def add_mlp(
        self, residual: Value, x: Value, up: str, down: str, width: int, f: Activation
    ) -> None:
        """Computes `residual += down(f(up(x)))`, with biases, in a width that can be quantised."""
        (h,) = self.graph.matmul(x, padded_rows(self.weight(up, width, x.width)))
        self.graph.bias(h, padded_columns(self.tensor(f"{up}.bias", width)), f)
        matrix = padded_columns(self.weight(down, residual.width, width))
        self.graph.add_matmul(residual, h, matrix)
        self.add_bias(residual, down)
