"""The slow work of loading and closing one model among others. It runs off the event loop."""

import gc
import logging
import re
import time
import weakref
from dataclasses import dataclass, field
from pathlib import Path

from lucebox import machine
from lucebox.chat.engine import ChatEngine
from lucebox.checkpoint import Tokenizer
from lucebox.checkpoint.locate import offline
from lucebox.errors import LuceboxError, RequestError
from lucebox.inventory.inventory import Entry
from lucebox.loader.hardware import CPU
from lucebox.loader.plan import CPU_POOL_SHARE
from lucebox.loader.sharing import Conversion, CrowdedError, Sharing, UnconvertedError
from lucebox.server.served import ServedModel, load_served
from lucebox.settings.scopes import NOT_INHERITED

FLAG = re.compile(r" --([a-z-]+)")

# A closed model's tokenizer lives on until the threads that last used the model have let go.
Remnant = weakref.ref[Tokenizer]
LINGER_SECONDS = 0.25
LINGER_POLL_SECONDS = 0.002

log = logging.getLogger(__name__)


@dataclass
class LoadHistory:
    """A load is tried again after each obstacle, and this lasts from try to try."""

    start_time: float = field(default_factory=time.monotonic)
    converted: set[Path] = field(default_factory=set)


def load_beside(
    entry: Entry, sharing: Sharing | None
) -> ServedModel | list[int] | Conversion | RequestError:
    """Returns the model, the neighbours in its way, a conversion that it needs, or a refusal.

    Nothing is raised, since an error's frames would keep what the load has read.
    """
    try:
        with offline():
            return load_served(entry.settings, sharing)
    except CrowdedError as error:
        return error.neighbours
    except UnconvertedError as error:
        return error.conversion
    except (LuceboxError, OSError) as error:
        return load_error(entry, error)
    except Exception:
        return internal_error(entry)


def log_arrival(model: ServedModel, history: LoadHistory) -> None:
    log.info(
        "loaded %s in %.1fs: %.2f GB on %s, context %d",
        model.name,
        time.monotonic() - history.start_time,
        model.memory_use.held.total() / 1e9,
        model.model.plan.device,
        model.model.context,
    )


def convert(entry: Entry, conversion: Conversion) -> RequestError | None:
    """Returns the refusal for the model's requests, if its files are at fault."""
    log.info("converting the weights of %s for its first load", entry.name)
    try:
        conversion.run()
    except (LuceboxError, OSError) as error:
        return load_error(entry, error)
    return None


def internal_error(entry: Entry) -> RequestError:
    """Logs the exception that is being handled, which is a bug."""
    log.exception("loading %s failed", entry.name)
    return RequestError(f"{entry.name} failed to load: see the server's log", status=500)


def load_error(entry: Entry, cause: LuceboxError | OSError) -> RequestError:
    """This is no 5xx, since a retry would fail too, and a router would drop the whole daemon."""
    message = f"{entry.name} cannot be loaded: {cause}"
    advised = {flag.replace("-", "_") for flag in FLAG.findall(message)}
    if advised.intersection(NOT_INHERITED) and entry.settings.provenance.is_on_demand:
        message += " (such flags are the default model's: use a [models.NAME] table in config.toml)"
    return RequestError(message, "model", code="model_load_failed")


def share_spare_memory(models: list[ServedModel]) -> None:
    """A KV cache takes RAM only as it fills, so together they must stay within what is free."""
    growing = [each for each in models if isinstance(each, ChatEngine) and each.model.plan.uses_cpu]
    promised = sum(model.memory_use.promised[CPU] for model in models)
    spare = int(max(0, machine.available_memory() - promised) * CPU_POOL_SHARE)
    for model in growing:
        model.instance.limit_growth(spare // len(growing) if len(models) > 1 else None)


def settle_heap(remnant: Remnant | None = None) -> None:
    """Frees what a closed model or a load has left, and hides the rest from the collector.

    A full collection that scanned all of the models' objects would stall the streams.
    """
    deadline = time.monotonic() + LINGER_SECONDS
    while remnant and remnant() and time.monotonic() < deadline:
        time.sleep(LINGER_POLL_SECONDS)
    re.purge()  # Each load compiles patterns with a secret of its own, which `re` would keep.
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    machine.trim_heap()
