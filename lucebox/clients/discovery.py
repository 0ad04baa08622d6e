"""Finds the user's servers: the configured one, and any that was started on another port."""

from enum import StrEnum
from typing import NamedTuple

import httpx
from pydantic import ValidationError

from lucebox.bench.connection import ServerApi, local_url, server_address
from lucebox.bench.waiting import HealthResponse
from lucebox.clients.records import live_records
from lucebox.errors import LuceboxError
from lucebox.progress import Progress
from lucebox.settings import Settings

PROBE_TIMEOUT_SECONDS = 10  # A daemon answers /health/live at once, whatever else it is doing.


class State(StrEnum):
    READY = "ready"
    LOADING = "loading"
    STOPPING = "stopping"
    FAILED = "failed"
    ABSENT = "absent"  # Nothing listens.
    SILENT = "silent"  # Something listens, but it does not answer.
    FOREIGN = "foreign"  # Another program answers.


class Probe(NamedTuple):
    server: ServerApi
    state: State
    progress: Progress | None = None
    is_temporary: bool = False

    @property
    def is_running(self) -> bool:
        return self.state in (State.READY, State.LOADING)


def probe(server: ServerApi, *, is_temporary: bool = False) -> Probe:
    """Sends no key, since it is not yet known what listens there."""
    try:
        response = httpx.get(
            f"{server.url}/health/live", timeout=PROBE_TIMEOUT_SECONDS, trust_env=False
        )
        health = HealthResponse.model_validate_json(response.content)
    except (httpx.ConnectError, httpx.ConnectTimeout):
        return Probe(server, State.ABSENT)
    except httpx.TimeoutException:
        return Probe(server, State.SILENT)
    except (httpx.HTTPError, ValidationError):
        return Probe(server, State.FOREIGN)
    state = State.READY if health.status == "ok" else State(health.status)
    return Probe(server, state, health.progress, is_temporary)


def probe_all(
    settings: Settings, url: str | None = None, api_key: str | None = None
) -> list[Probe]:
    """Probes `url` alone, or else the configured address and then the recorded ones."""
    address = server_address(settings, url, api_key)
    first = probe(ServerApi(*address))
    if url:
        return [first]
    probes = [first]
    for record in live_records():
        server = ServerApi(local_url(record.host, record.port), address.api_key)
        # The configured host may be another spelling of the recorded one.
        has_answered = first.is_running and record.port == settings.port
        if server.url != first.server.url and not has_answered:
            probes.append(probe(server, is_temporary=record.is_temporary))
    return probes


def lasting_server(probes: list[Probe]) -> ServerApi | None:
    """Returns the first that runs. A temporary one could end in the middle of a reply."""
    return next((each.server for each in probes if each.is_running and not each.is_temporary), None)


def choose_server(settings: Settings, url: str | None, api_key: str | None) -> ServerApi:
    """Falls back on the configured address, where any compatible server will do."""
    named = ServerApi(*server_address(settings, url, api_key))
    if url or not live_records():
        return named
    return lasting_server(probe_all(settings, None, api_key)) or named


def require_running(probes: list[Probe]) -> list[Probe]:
    """If no server runs, the error says what there is at the first address."""
    if running := [each for each in probes if each.is_running]:
        return running
    url = probes[0].server.url
    raise LuceboxError(
        {
            State.ABSENT: f"no server is running at {url}: run `lucebox serve` or `lucebox start`",
            State.SILENT: f"something listens at {url}, but it does not answer",
            State.FOREIGN: f"another program answers at {url}: run `lucebox serve` with a --port",
            State.STOPPING: f"the server at {url} is stopping",
            State.FAILED: f"the server at {url} has failed: see its log",
        }[probes[0].state]
    )
