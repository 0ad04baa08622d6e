"""Draft models: networks that propose a target model's next tokens, for speculative decoding."""

from lucebox.models.drafters.base import PREFIX, DraftModel
from lucebox.models.drafters.dflash import DFlash
from lucebox.models.drafters.dflash2 import DFlash2
from lucebox.models.drafters.mtp import Mtp
from lucebox.models.drafters.small import SmallModel

__all__ = ["PREFIX", "DFlash", "DFlash2", "DraftModel", "Mtp", "SmallModel"]
