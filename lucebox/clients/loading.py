"""Loads and unloads the models of a running server."""

from concurrent.futures import wait

from lucebox.background import in_background
from lucebox.bench.connection import ServerApi, ServerError
from lucebox.bench.waiting import POLL_SECONDS, show_load
from lucebox.clients.served_models import ListedModel, find_model, get_model, unknown_model_error
from lucebox.console import warn
from lucebox.errors import LuceboxError
from lucebox.progress import Progress


def load(server: ServerApi, model: ListedModel) -> None:
    """Shows the progress, unless the load is over at once."""
    if model.status not in ("unloaded", "loading"):
        return
    loading = in_background(lambda: server.get("/props", model=model.id), "loading")

    def poll() -> Progress | None:
        while not wait([loading], POLL_SECONDS).done:
            latest = get_model(server, model.id)
            if latest and latest.progress:
                return latest.progress
        return None

    show_load(poll(), poll)
    loading.result()


def unload(server: ServerApi, model: ListedModel) -> None:
    """A busy model is unloaded once its requests have ended."""
    server.post("/api/generate", {"model": model.id, "keep_alive": 0, "stream": False})


def unload_from(servers: list[ServerApi], name: str) -> list[str]:
    """Unloads the model wherever it is loaded, and says what has become of it."""
    found: dict[ServerApi, ListedModel] = {}
    refusals: list[LuceboxError] = []
    for server in servers:
        try:
            if model := find_model(server, name):
                found[server] = model
        except ServerError as error:
            refusals.append(error)
    loaded = {server: model for server, model in found.items() if model.status != "unloaded"}
    if refusals and not loaded:
        raise refusals[0]  # That server may well have it loaded.
    if not found:
        raise unknown_model_error(servers[0], name)
    for refusal in refusals:
        warn(str(refusal))
    lines = [_unload_and_tell(server, model) for server, model in loaded.items()]
    return lines or [f"{name} is not loaded"]


def _unload_and_tell(server: ServerApi, model: ListedModel) -> str:
    unload(server, model)
    latest = get_model(server, model.id)
    if latest and latest.status != "unloaded":
        return f"{model.name} is busy, and is unloaded once its requests have ended"
    return f"Unloaded {model.name} from {server.url}"
