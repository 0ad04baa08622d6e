"""Finds the weights that loads have quantised into cache_dir, and tells what each was made of."""

import re
from contextlib import suppress
from os.path import realpath
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint.quantize import QUANTIZED_FOLDER, cache_key

FILE_NAME = re.compile(r"(?P<label>.*)-(?P<key>[0-9a-f]{16})\.safetensors(\.partial)?")
RECIPE = re.compile(rb'"recipe":"([0-9a-f]+)"')
METADATA_BYTES = 256  # The header starts with its metadata.


class Converted(NamedTuple):
    file: Path
    label: str  # the name of its model, as far as a file's name can hold it
    key: str
    recipe: str

    def is_made_of(self, checkpoint: Path) -> bool:
        """The file's name holds only a hash of the path, as the load that wrote it spelled that."""
        in_real_folder = Path(realpath(checkpoint.parent), checkpoint.name)
        spellings = (checkpoint, checkpoint.absolute(), in_real_folder, Path(realpath(checkpoint)))
        return any(cache_key(path, self.recipe) == self.key for path in spellings)


def converted_weights(cache_dir: Path) -> list[Converted]:
    found = []
    with suppress(OSError):
        for file in sorted((cache_dir / QUANTIZED_FOLDER).iterdir()):
            if name := FILE_NAME.fullmatch(file.name):
                found.append(Converted(file, name["label"], name["key"], _recipe_in(file)))
    return found


def _recipe_in(file: Path) -> str:
    with suppress(OSError), file.open("rb") as opened:
        if recipe := RECIPE.search(opened.read(METADATA_BYTES)):
            return recipe[1].decode()
    return ""
