"""Cuts an image into square tiles, to the pixel as the processor of Idefics3 does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from PIL import Image

from lucebox.models.vision.tower import Grid
from lucebox.pictures import Size

UNSPLIT = Grid(0, 0)


class _Plan(NamedTuple):
    scaled: Size  # This keeps the image's proportions.
    stretched: Size  # This is whole tiles.
    grid: Grid


@dataclass(frozen=True)
class Tiling:
    """An image becomes a grid of tiles, and then one more tile that shows all of it."""

    tile_size: int
    longest_edge: int  # Every image is scaled to this, upwards too.
    resample: Image.Resampling
    splits: bool
    tile_limit: int | None  # An image that would have more tiles is scaled to a shorter edge.

    @property
    def max_tiles(self) -> int:
        sides = range(1, self._tiles_along(self.longest_edge) + 1)
        grids = [Grid(*shape) for shape in product(sides, sides) if shape != (1, 1)]
        return 1 + max((grid.cells for grid in grids if self._allows(grid)), default=0)

    def grid(self, size: Size) -> Grid:
        return self._plan(size).grid

    def tiles(self, image: Image.Image) -> Iterator[Image.Image]:
        plan = self._plan(Size(*image.size))
        side = self.tile_size
        image = image.resize(plan.scaled, self.resample).resize(plan.stretched, self.resample)
        for row, column in product(*map(range, plan.grid)):
            yield image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))
        yield image.resize((side, side), self.resample)

    def _plan(self, size: Size) -> _Plan:
        plan = self._plan_for(size, self.longest_edge)
        while plan.grid != UNSPLIT and not self._allows(plan.grid):
            plan = self._plan_for(size, (max(plan.grid) - 1) * self.tile_size)
        return plan

    def _plan_for(self, size: Size, longest_edge: int) -> _Plan:
        side = self.tile_size
        scaled = _scaled(size, longest_edge, multiple=2)
        stretched = _scaled(scaled, self._tiles_along(max(scaled)) * side, multiple=side)
        if not self.splits or max(scaled) <= side:
            return _Plan(scaled, Size(side, side), UNSPLIT)
        return _Plan(scaled, stretched, Grid(stretched.height // side, stretched.width // side))

    def _allows(self, grid: Grid) -> bool:
        return self.splits and (self.tile_limit is None or grid.cells < self.tile_limit)

    def _tiles_along(self, length: int) -> int:
        return math.ceil(length / self.tile_size)


def _scaled(size: Size, longest_edge: int, multiple: int) -> Size:
    """Scales a size. Its shorter edge is truncated, and then raised to a multiple."""

    def raised(length: float) -> int:
        return max(1, math.ceil(int(length) / multiple) * multiple)

    # The ratio is rounded first, as in transformers, where that sometimes costs a pixel.
    ratio = size.width / size.height
    if size.width >= size.height:
        return Size(longest_edge, raised(longest_edge / ratio))
    return Size(raised(longest_edge * ratio), longest_edge)
