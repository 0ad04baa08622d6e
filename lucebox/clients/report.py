"""What `ps` and `status` say of the running servers."""

import time
from typing import NamedTuple

import httpx
from rich.filesize import decimal

from lucebox.bench.connection import Json, ServerError
from lucebox.clients.discovery import Probe, State
from lucebox.clients.served_models import ListedModel, list_models
from lucebox.console import printable

HEADINGS = ("NAME", "MEMORY", "DEVICE", "CONTEXT", "REQUESTS", "UNLOADS")
SECONDS_IN = {"d": 86400, "h": 3600, "min": 60}


class ServerReport(NamedTuple):
    probe: Probe
    models: list[ListedModel]  # those that are loaded or loading
    refusal: ServerError | None  # why they could not be listed

    @classmethod
    def of(cls, probe: Probe) -> "ServerReport":
        try:
            models = list_models(probe.server) if probe.state == State.READY else []
        except ServerError as error:
            return cls(probe, [], error)
        return cls(probe, [model for model in models if model.status != "unloaded"], None)

    @property
    def needs_key(self) -> bool:
        return bool(self.refusal and self.refusal.status == httpx.codes.UNAUTHORIZED)

    def summary(self) -> str:
        url = self.probe.server.url
        who = "A temporary server" if self.probe.is_temporary else "The server"
        if self.probe.state == State.LOADING:
            return f"{who} at {url} is starting. {printable(str(self.probe.progress or ''))}"
        running = f"{who} is running at {url}"
        if self.needs_key:
            return f"{running}, and needs its key to say more: see --api-key"
        if self.refusal:
            return f"{running}, but {self.refusal}"
        names = [each.name + (" (loading)" if each.progress else "") for each in self.models]
        return f"{running}, with {', '.join(names) or 'no model loaded'}"

    def as_json(self) -> Json:
        progress = self.probe.progress
        return {
            "url": self.probe.server.url,
            "state": self.probe.state,
            "progress": progress and vars(progress),
            "temporary": self.probe.is_temporary,
            "needs_key": self.needs_key,
            "models": [model.id for model in self.models],
        }


def model_rows(reports: list[ServerReport]) -> list[tuple[str, ...]]:
    """A column names the server only if there are several."""
    rows: list[tuple[str, ...]] = [(*HEADINGS, "SERVER")]
    for report in reports:
        rows += [(*_row(model), report.probe.server.url) for model in report.models]
    return rows if len(reports) > 1 else [row[:-1] for row in rows]


def models_json(reports: list[ServerReport]) -> list[Json]:
    return [
        {
            "name": model.id,
            "server": report.probe.server.url,
            "context": model.max_model_len,
            **model.model_dump(include={"default", "abilities", "status", "progress", "loaded"}),
        }
        for report in reports
        for model in report.models
    ]


def _row(model: ListedModel) -> tuple[str, ...]:
    context = str(model.max_model_len or "-")
    loaded = model.loaded
    if not loaded:
        return model.name, "-", "-", context, "-", printable(str(model.progress or "-"))
    memory = decimal(loaded.memory_bytes)
    device = printable(loaded.device)
    if 0 < loaded.gpu_bytes < loaded.memory_bytes:
        device += f" ({loaded.gpu_bytes / loaded.memory_bytes:.0%} GPU)"
    if loaded.expires_at is None:
        unloads = "only for room"
    elif loaded.requests:
        unloads = "after its requests"
    else:
        unloads = f"in {_time_left(loaded.expires_at - time.time())}"
    return model.name, memory, device, context, str(loaded.requests), unloads


def _time_left(seconds: float) -> str:
    for unit, size in SECONDS_IN.items():
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"
