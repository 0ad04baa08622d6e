"""Starts the server: take the port, load the model, serve until told to stop."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from hypercorn.asyncio import serve as run_hypercorn
from hypercorn.config import Config

from lucebox.chat.assistant import Assistant
from lucebox.console import console, warn
from lucebox.errors import LuceboxError
from lucebox.runtime.model import load_model
from lucebox.runtime.sources import from_volume
from lucebox.server.app import create_app
from lucebox.server.banner import banner
from lucebox.server.connection import close_connections_promptly
from lucebox.server.guard import is_local
from lucebox.server.intake import STALL_SECONDS
from lucebox.server.notify import notify
from lucebox.settings import Process, Settings

DRAIN_SECONDS = 30  # the service unit and `docker stop` allow 45
IDLE_CONNECTION_SECONDS = 620  # longer than clients keep theirs, so they never reuse a closed one


def run(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("lucebox").setLevel(logging.INFO)
    # First, so that a taken port is reported before a long download.
    listener = listen(settings.host, settings.port)
    if Process().in_image:
        settings = from_volume(settings)
    notify("STATUS=Loading the model")
    assistant = Assistant(load_model(settings), settings)
    gc.freeze()  # what exists now is here to stay, and scanning it would stall streams

    if assistant.prompter.markers and (adjusted := assistant.envelope.adjusted_tiers):
        warn(f"effort tiers adjusted to rise in order and fit the limits: {', '.join(adjusted)}")
    if not settings.api_key and not is_local(settings):
        warn(f"anyone who can reach {settings.host} can use this server: consider --api-key")
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    asyncio.run(serve(assistant, listener, partial(_until_signalled, assistant, url)))
    assistant.scheduler.stopped.result()  # a failure, for the service to restart after


async def _until_signalled(assistant: Assistant, url: str) -> None:
    """SIGTERM lets the requests in flight end. SIGINT, or a failed device, fails them at once."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def stop(patience: float) -> None:
        loop.call_later(patience, assistant.scheduler.close)
        stopping.set()

    loop.add_signal_handler(signal.SIGTERM, stop, DRAIN_SECONDS)
    loop.add_signal_handler(signal.SIGINT, stop, 0)
    assistant.scheduler.stopped.add_done_callback(partial(_set_if_failed, loop, stopping))
    console.print(banner(assistant, url))
    notify("READY=1", f"STATUS=Serving {assistant.name} on {url}")
    await stopping.wait()
    notify("STOPPING=1", "STATUS=Finishing the requests in flight")


def _set_if_failed(
    loop: asyncio.AbstractEventLoop, event: asyncio.Event, end: Future[None]
) -> None:
    if end.exception() and not loop.is_closed():
        loop.call_soon_threadsafe(event.set)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel drops a client that has stopped reading, which cancels its work.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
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
    assistant: Assistant, listener: socket.socket, stop: Callable[[], Awaitable[Any]]
) -> None:
    """Serves until `stop` returns, and then until the requests in flight have ended."""
    close_connections_promptly()
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.errorlog = logging.getLogger("hypercorn")
    config.keep_alive_timeout = IDLE_CONNECTION_SECONDS
    config.graceful_timeout = DRAIN_SECONDS + 5
    config.backlog = 1024
    app: Any = create_app(assistant)
    try:
        await run_hypercorn(app, config, shutdown_trigger=stop, mode="asgi")
    finally:
        assistant.scheduler.close()
