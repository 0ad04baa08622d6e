"""A loaded model's sight: its tower, which is loaded when the first image comes."""

from dataclasses import dataclass

from lucebox.models.vision import Tower
from lucebox.runtime.image_encoder import LoadProgram
from lucebox.runtime.images import ImageTokens


@dataclass(frozen=True)
class Vision:
    tokens: ImageTokens
    row_token: int  # the id of the tower's
    load: LoadProgram

    @property
    def tower(self) -> Tower:
        return self.tokens.tower
