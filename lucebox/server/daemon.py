"""Starts the server: take the port, load the model, serve until told to stop."""

import asyncio
import gc
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from hypercorn.asyncio import serve as run_hypercorn
from hypercorn.config import Config

from lucebox.chat.assistant import Assistant
from lucebox.console import console, warn
from lucebox.errors import LuceboxError
from lucebox.runtime.model import load_model
from lucebox.server.app import create_app
from lucebox.server.banner import banner
from lucebox.server.guard import is_loopback
from lucebox.settings import Settings

IDLE_CONNECTION_SECONDS = 620  # longer than clients keep theirs, so they never reuse a closed one


def run(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("lucebox").setLevel(logging.INFO)
    # First, so that a taken port is reported before a long download.
    listener = listen(settings.host, settings.port)
    assistant = Assistant(load_model(settings), settings)
    gc.freeze()  # what exists now is here to stay, and scanning it would stall streams

    if assistant.prompter.markers and (adjusted := assistant.envelope.adjusted_tiers):
        warn(f"effort tiers adjusted to rise in order and fit the limits: {', '.join(adjusted)}")
    if not settings.api_key and not is_loopback(settings.host):
        warn(f"anyone who can reach {settings.host} can use this server: consider --api-key")
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    console.print(banner(assistant, f"http://{host}:{listener.getsockname()[1]}"))
    asyncio.run(serve(assistant, listener))


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((host, port))
        listener.listen()
    except (OSError, TypeError) as error:
        listener.close()
        reason = error.strerror if isinstance(error, OSError) else error
        raise LuceboxError(
            f"cannot listen on {host}:{port}: {reason}; see --host and --port"
        ) from None
    return listener


async def serve(
    assistant: Assistant, listener: socket.socket, stop: Callable[[], Awaitable[Any]] | None = None
) -> None:
    """Serves until `stop` returns or, without one, until SIGINT or SIGTERM."""
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.errorlog = logging.getLogger("hypercorn")
    config.keep_alive_timeout = IDLE_CONNECTION_SECONDS
    config.backlog = 1024
    app: Any = create_app(assistant)
    try:
        await run_hypercorn(app, config, shutdown_trigger=stop, mode="asgi")
    finally:
        assistant.scheduler.close()
