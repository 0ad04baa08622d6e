"""Does the work of `lucebox rm`, which also concerns the running servers."""

from rich.filesize import decimal

from lucebox.bench.connection import ServerApi, ServerError
from lucebox.checkpoint.names import qualified
from lucebox.checkpoint.stored import Place
from lucebox.clients.discovery import probe_all
from lucebox.clients.loading import unload
from lucebox.clients.served_models import find_model
from lucebox.console import warn
from lucebox.inventory.holding_names import holding_named, unlinked
from lucebox.inventory.holdings import Holding, holdings
from lucebox.inventory.leftovers import remainder_of, strays_of
from lucebox.inventory.removal import (
    Removal,
    holding_off_writers,
    named_checkpoints,
    plan_removals,
    remove,
)
from lucebox.inventory.tables import Tables
from lucebox.settings import Settings
from lucebox.settings.table_layout import header_for


def remove_models(
    names: list[str], settings: Settings, url: str | None, api_key: str | None
) -> bool:
    """Deletes nothing unless every name is good. Returns False if one had nothing of ours."""
    tables = Tables(settings)
    held = holdings(settings, tables)
    chosen = list(dict.fromkeys(holding_named(name, held, settings, tables) for name in names))
    removals = plan_removals(chosen, held, settings)
    with holding_off_writers(removals, settings):
        leaving = [removal.holding for removal in removals if removal.removes_model]
        probes = probe_all(settings, url, api_key) if leaving else []
        servers = [probe.server for probe in probes if probe.is_running]
        for holding in leaving:
            defined = _tables_on(holding, tables)
            for server in servers:
                _unload(server, [qualified(holding.stored), holding.stored.spec, *defined], holding)
            _warn_if_configured(holding, settings, tables, defined)
        for removal in removals:
            _remove_and_tell(removal, held, settings)
    return all(removal.files or removal.converted for removal in removals)


def _remove_and_tell(removal: Removal, held: list[Holding], settings: Settings) -> None:
    holding = removal.holding
    is_link = holding.stored.place is Place.MODELS and holding.stored.path.is_symlink()
    remainder = remainder_of(holding)
    has_target = holding.stored.path.exists()
    freed = decimal(remove(removal, settings))
    if not removal.removes_model:
        done = f"Freed {freed} that lucebox kept for" if removal.converted else "Did not remove"
        print(f"{done} {holding.name}. {remainder}")
    elif is_link and has_target:
        print(f"Removed the link {holding.name}, which freed {freed}. {remainder}")
    else:
        print(f"Removed {holding.name}, which freed {freed}")
        if strays := strays_of(holding, held, settings):
            print(strays)


def _tables_on(holding: Holding, tables: Tables) -> list[str]:
    return [
        name
        for name, model in tables.definitions.items()
        if tables.identity_of(model) == holding.stored.identity
    ]


def _unload(server: ServerApi, names: list[str], holding: Holding) -> None:
    """A short name could be that of the server's default, which may lie anywhere."""
    try:
        found = filter(None, (find_model(server, name) for name in names))
        for model in {model.id: model for model in found}.values():
            if model.status != "unloaded":
                unload(server, model)
                print(f"Unloading {model.name} from {server.url}")
            if model.default:
                warn(f"{model.name} is the default of {server.url}: restart that with another")
    except ServerError as error:
        warn(f"{holding.name} may stay loaded: {error}")


def _warn_if_configured(
    holding: Holding, settings: Settings, tables: Tables, defined: list[str]
) -> None:
    if holding.stored.identity == tables.configured_identity:
        warn(
            f"{holding.name} is the model in config.toml, so the next start will look for it: "
            "choose another with `lucebox config set model NAME`"
        )
    if key := named_checkpoints(settings).get(unlinked(holding.stored.path)):
        warn(f"config.toml names {holding.name} in `{key}`, so the next start will look for it")
    for name in defined:
        warn(f"{header_for(name)} in config.toml needs {holding.name}")
