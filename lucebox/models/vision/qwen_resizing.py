"""Chooses the grid of tokens that Qwen's tower gives an image, as its processor does."""

import math
from dataclasses import dataclass

from lucebox.errors import RequestError
from lucebox.models.vision.tower import Grid
from lucebox.pictures import Size

MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class Resizing:
    """An image is scaled to whole tokens, and keeps its size unless its area is out of bounds."""

    token_side: int  # in pixels, as are the areas
    min_area: int
    max_area: int

    @property
    def max_tokens(self) -> int:
        return max(1, self.max_area // self.token_side**2)

    def grid(self, size: Size) -> Grid:
        if max(size) > MAX_ASPECT_RATIO * min(size):
            raise RequestError(
                f"an image of {size.width}x{size.height} pixels is too narrow for this model: "
                f"one side may be at most {MAX_ASPECT_RATIO} times the other"
            )
        side = self.token_side
        grid = Grid(round(size.height / side), round(size.width / side))
        if grid.cells * side**2 < min(self.min_area, self.max_area):
            grid = self._enlarged(size)
        return grid if grid.cells <= self.max_tokens else self._reduced(size)

    def _enlarged(self, size: Size) -> Grid:
        factor = math.sqrt(self.min_area / (size.height * size.width))
        columns, rows = (math.ceil(length * factor / self.token_side) for length in size)
        return Grid(rows, columns)

    def _reduced(self, size: Size) -> Grid:
        """A strip that is thinner than a token is squeezed, where transformers passes its limit."""
        divisor = math.sqrt(size.height * size.width / self.max_area)
        lengths = (math.floor(length / divisor / self.token_side) for length in size)
        columns, rows = (min(max(1, length), self.max_tokens) for length in lengths)
        return Grid(rows, columns)
