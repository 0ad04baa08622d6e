"""Starts the server: take the port, serve while the model loads, and go on until told to stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

from hypercorn.asyncio import serve as run_hypercorn
from hypercorn.config import Config

from lucebox.chat.engine import ChatEngine
from lucebox.console import console, warn
from lucebox.errors import LuceboxError
from lucebox.loader.volume import from_volume
from lucebox.server.app import create_app
from lucebox.server.holder import LOADING, ModelHolder
from lucebox.server.http.body import STALL_SECONDS
from lucebox.server.http.connection import close_connections_promptly
from lucebox.server.http.guard import is_local
from lucebox.server.introspection.banner import banner
from lucebox.server.notify import notify
from lucebox.settings import Settings, read_environment

DRAIN_SECONDS = 30  # the service unit and `docker stop` allow 45
IDLE_CONNECTION_SECONDS = 620  # longer than clients keep theirs, so they never reuse a closed one
LONG_LOAD_SECONDS = 3  # a shorter load says nothing before the banner
STATUS_SECONDS = 1  # between reports to systemd
UNWIND_SECONDS = 1  # for a load that is interrupted


def run(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("lucebox").setLevel(logging.INFO)
    # First, so that a taken port is reported before a long download.
    listener = listen(settings.host, settings.port)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    holder = ModelHolder()
    asyncio.run(serve(settings, holder, listener, partial(_until_stopped, settings, holder, url)))
    holder.raise_if_failed()  # for the service to restart after


async def _until_stopped(settings: Settings, holder: ModelHolder, url: str) -> None:
    """Loads the model, and returns when it is time to stop.

    SIGTERM lets the requests in flight end. SIGINT, or a failed device, fails them at once.
    """
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()

    def stop(drain_seconds: float) -> None:
        loop.call_later(drain_seconds, lambda: asyncio.ensure_future(holder.close()))
        stopping.set()

    loop.add_signal_handler(signal.SIGTERM, stop, DRAIN_SECONDS)
    loop.add_signal_handler(signal.SIGINT, stop, 0)
    stopped = asyncio.create_task(stopping.wait())
    loading = asyncio.create_task(holder.load(partial(_load, settings)))
    reporting = asyncio.create_task(_report_progress(holder, url))
    await asyncio.wait([loading, stopped], return_when=asyncio.FIRST_COMPLETED)
    reporting.cancel()
    if not loading.done():
        await _abandon(holder, loading)
    if not (chat_engine := holder.chat_engine):
        return

    chat_engine.stopped.add_done_callback(partial(_set_if_failed, loop, stopping))
    console.print(banner(chat_engine, url))
    notify("READY=1", f"STATUS=Serving {chat_engine.name} on {url}")
    await stopped
    notify("STOPPING=1", "STATUS=Finishing the requests in flight")


def _load(settings: Settings) -> ChatEngine:
    if read_environment().in_image:
        settings = from_volume(settings)
    chat_engine = ChatEngine.load(settings)
    # Scanning all that exists now would stall streams. Closing a model does not need the collector.
    gc.freeze()

    if chat_engine.prompt_builder.markers and (adjusted := chat_engine.envelope.adjusted_tiers):
        warn(f"effort tiers adjusted to rise in order and fit the limits: {', '.join(adjusted)}")
    if not settings.api_key and not is_local(settings):
        warn(f"anyone who can reach {settings.host} can use this server: consider --api-key")
    return chat_engine


async def _report_progress(holder: ModelHolder, url: str) -> None:
    """Keeps systemd informed, and tells the user where to look if the load is a long one."""
    notify(f"STATUS={LOADING}")
    await asyncio.sleep(LONG_LOAD_SECONDS)
    while not holder.tracker.current:  # a model may yet be refused, which is to take one line
        await asyncio.sleep(STATUS_SECONDS)
    console.print(f"Still loading; {url} shows the progress")
    while True:
        notify(f"STATUS={holder.progress}")
        await asyncio.sleep(STATUS_SECONDS)


async def _abandon(holder: ModelHolder, loading: asyncio.Task[None]) -> NoReturn:
    """Ends the process in the middle of a load, which gets a moment to delete what it began."""
    notify("STOPPING=1")
    holder.tracker.cancel()
    await asyncio.wait([loading], timeout=UNWIND_SECONDS)
    console.show_cursor()  # a progress bar hides it
    # An ordinary exit would wait for a thread that may be stuck in a socket or in the engine.
    os._exit(0)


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
    settings: Settings,
    holder: ModelHolder,
    listener: socket.socket,
    stop: Callable[[], Awaitable[Any]],
) -> None:
    """Serves until `stop` returns, and then until the requests in flight have ended."""
    close_connections_promptly()
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.errorlog = logging.getLogger("hypercorn")
    config.keep_alive_timeout = IDLE_CONNECTION_SECONDS
    config.graceful_timeout = DRAIN_SECONDS + 5
    config.backlog = 1024
    app: Any = create_app(settings, holder)
    try:
        await run_hypercorn(app, config, shutdown_trigger=stop, mode="asgi")
    finally:
        await holder.close()
