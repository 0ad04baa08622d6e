"""Downloads models, and lists those in the models folder."""

import shlex
from pathlib import Path

from lucebox.checkpoint.locate import Location, installed, spelled_out
from lucebox.host.catalogue import draft_model_for
from lucebox.inventory.tables import Tables, with_own_table
from lucebox.loader.fetch import fetch
from lucebox.loader.find import find_model, model_for
from lucebox.models.pooling import is_pooling_model
from lucebox.settings import Settings


def download(settings: Settings) -> list[Path]:
    """A model that is named on the command line comes with its known draft model, if it has one."""
    if settings.model and settings.source("model") == "flag" and not settings.draft:
        draft = draft_model_for(spelled_out(settings.model, settings.models))
        settings = settings.model_copy(update={"draft": draft})
    return fetch(settings)


def pull_model(settings: Settings) -> str:
    """Downloads the model, and returns a sentence that says how to use it."""
    own = with_own_table(settings, may_ask_hub=True)
    download(own)
    name = _listed_name(own)
    command = "serve" if is_pooling_model(*find_model(own)) else "run"
    return f"{name} is ready: name it in a request, or try `lucebox {command} {shlex.quote(name)}`"


def _listed_name(settings: Settings) -> str:
    tables = Tables(settings)
    if settings.provenance.table in tables.definitions:
        return str(settings.provenance.table)
    identity = tables.identity_of(model_for(settings))
    stored = next((each for each in tables.names.models if each.identity == identity), None)
    return tables.names.id_of(stored, taken=tables.definitions) if stored else model_for(settings)


def downloaded_sizes(folder: Path) -> dict[str, int]:
    """Returns the bytes of each model in the folder, by its name."""
    return {name: Location(folder / name).size() for name in installed(folder)}
