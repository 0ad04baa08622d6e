"""What `lucebox ls` says of each holding, and of each model that config.toml defines."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from lucebox.checkpoint.file_names import LISTING_FILE, QUANT_TAG
from lucebox.checkpoint.stored import Place
from lucebox.errors import LuceboxError
from lucebox.inventory.description import Ability
from lucebox.inventory.description_cache import DescriptionCache
from lucebox.inventory.holdings import Holding, Role, holdings, size_of
from lucebox.inventory.tables import Tables
from lucebox.settings import Settings, config_path
from lucebox.settings.per_model import configured_model, settings_for

Status = Literal["ready", "incomplete", "refused", "unused"]

INCOMPLETE = "`lucebox pull` resumes it, and `lucebox rm` frees it"
UNUSED = "its source is gone, or was served by a path"


class Row(NamedTuple):
    name: str
    kind: str  # a role, or a model's first ability
    place: str
    path: str
    bytes: int = 0  # with the converted ones
    converted_bytes: int = 0
    modified: int | None = None  # a Unix time
    status: Status = "ready"
    problem: str | None = None
    abilities: tuple[Ability, ...] = ()
    type: str | None = None
    parameters: int | None = None
    context: int | None = None
    configured: bool = False


def rows(settings: Settings) -> Iterator[Row]:
    tables = Tables(settings)
    own_tables = set()
    for holding in holdings(settings, tables):
        row = _row_of(holding)
        if holding.role is Role.MODEL and holding.is_complete:
            own_tables.add(tables.table_of(holding.stored))
            row = row._replace(configured=holding.stored.identity == tables.configured_identity)
            row = _described(row, tables.settings_of(holding.stored))
        yield row
    configured_table = tables.definition_named(configured_model(settings) or "")
    for name, model in tables.definitions.items():
        if name not in own_tables:
            row = Row(name, Role.MODEL, "config", str(config_path()))
            row = row._replace(configured=name == configured_table)
            yield _described(row, settings_for(settings, model, name))


def _row_of(holding: Holding) -> Row:
    stored = holding.stored
    files = (*holding.files, *holding.converted)
    row = Row(
        name=holding.name,
        kind=holding.role,
        place="cache" if holding.role is Role.CONVERTED else stored.place,
        path=str(stored.path),
        bytes=size_of(files),
        converted_bytes=size_of(holding.converted),
        modified=_last_change(holding.files or holding.converted),
    )
    if stored.place is Place.MODELS and stored.path.suffix == ".gguf":
        row = row._replace(type="".join(QUANT_TAG.findall(stored.path.name)[-1:]).lower() or None)
    if holding.role is Role.CONVERTED:
        return row._replace(status="unused", problem=UNUSED)
    if stored.path.is_symlink() and not stored.path.exists():
        return row._replace(status="refused", problem="the target of its link is gone")
    return row if holding.is_complete else row._replace(status="incomplete", problem=INCOMPLETE)


def _described(row: Row, settings: Settings) -> Row:
    try:
        description = DescriptionCache().get(row.name, settings)
    except LuceboxError as error:
        return row._replace(status="refused", problem=str(error))
    return row._replace(
        kind=description.kind,
        abilities=description.abilities,
        type=description.weight_type,
        parameters=description.parameters,
        context=description.context,
    )


def _last_change(files: Iterable[Path]) -> int | None:
    times = []
    for file in files:
        with suppress(OSError):
            if file.name != LISTING_FILE:  # Each download from the repository writes it anew.
                times.append(int(file.stat().st_mtime))
    return max(times, default=None)
