"""Says what `rm` leaves of a model, and how to remove that."""

import shlex
from os.path import realpath

from lucebox.checkpoint.location import HUB_PREFIX
from lucebox.checkpoint.stored import Place
from lucebox.inventory.folder_files import download_folder
from lucebox.inventory.holdings import Holding
from lucebox.settings import Settings

MAX_NAMED_FILES = 3


def remainder_of(holding: Holding) -> str:
    """Says how to remove the files that are not lucebox's. Call it before they are unlinked."""
    stored = holding.stored
    if stored.place is Place.OLLAMA:
        return f"It is Ollama's: `ollama rm {shlex.quote(stored.address)}` removes it"
    for folder in stored.path.parents:
        if folder.name.startswith(HUB_PREFIX):
            return f"It lies in Hugging Face's cache: delete {folder} to remove it"
    return f"Its files lie outside the models folder: delete {realpath(stored.path)} to remove them"


def strays_of(removed: Holding, held: list[Holding], settings: Settings) -> str | None:
    """Names the files that keep a removed model's folder from going too."""
    path = removed.stored.path
    if removed.stored.place is not Place.MODELS:
        return None
    folder = download_folder(path, settings.models) or path
    others = (file for each in held if each != removed for file in each.files)
    if not folder.is_dir() or any(folder in file.parents and file.exists() for file in others):
        return None
    names = sorted(each.name for each in folder.iterdir())
    shown = ", ".join(names[:MAX_NAMED_FILES]) + (", ..." if names[MAX_NAMED_FILES:] else "")
    return f"{folder} stays, with files that are not this model's: {shown}"
