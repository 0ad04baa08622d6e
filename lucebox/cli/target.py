"""Which server a command talks to."""

from typing import Annotated

import typer

from lucebox.settings import Settings

Url = Annotated[str | None, typer.Option(help="By default, that of the configured server.")]
Key = Annotated[str | None, typer.Option(help="By default the configured key, for our own server.")]


def target(settings: Settings, url: str | None, api_key: str | None) -> tuple[str, str | None]:
    """An address and a key. The configured key goes only to the configured server."""
    if url:
        return url, api_key
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"
    return url, api_key or settings.plain("api_key")
