"""Runs the daemon: it takes the port, serves while the model loads, and stops on a signal."""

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
from lucebox.server.http.connection import patch_hypercorn
from lucebox.server.http.guard import is_local
from lucebox.server.introspection.banner import banner
from lucebox.server.notify import notify
from lucebox.settings import Settings, read_environment

DRAIN_SECONDS = 30  # The service unit and `docker stop` allow 45.
LAST_RESPONSE_SECONDS = 5  # After the drain, the requests that were failed get this long to say so.
IDLE_CONNECTION_SECONDS = 620  # Clients give theirs up sooner, so they never reuse a closed one.
LONG_LOAD_SECONDS = 3  # A shorter load says nothing before the banner.
STATUS_INTERVAL_SECONDS = 1  # systemd is told of the load's progress this often.
UNWIND_SECONDS = 1  # An interrupted load gets this long to delete what it began.
LISTEN_BACKLOG = 1024


def run(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("lucebox").setLevel(logging.INFO)
    # This comes first, so that a taken port is reported before a long download.
    listener = listen(settings.host, settings.port)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    holder = ModelHolder()
    shutdown_trigger = partial(_load_and_wait_for_stop, settings, holder, url)
    asyncio.run(serve(settings, holder, listener, shutdown_trigger))
    holder.raise_if_failed()  # The exit status of a failure makes the service restart.


async def _load_and_wait_for_stop(settings: Settings, holder: ModelHolder, url: str) -> None:
    """Loads the model, and returns when it is time to stop.

    SIGTERM lets the requests in flight end. SIGINT, or a failed device, fails them at once.
    """
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()

    def stop(drain_seconds: float) -> None:
        loop.call_later(drain_seconds, holder.start_closing)
        stopping.set()

    loop.add_signal_handler(signal.SIGTERM, stop, DRAIN_SECONDS)
    loop.add_signal_handler(signal.SIGINT, stop, 0)
    stopped = asyncio.create_task(stopping.wait())
    loading = asyncio.create_task(holder.load(partial(_load, settings)))
    reporting = asyncio.create_task(_report_progress(holder, url))
    await asyncio.wait([loading, stopped], return_when=asyncio.FIRST_COMPLETED)
    reporting.cancel()
    if not loading.done():
        await _exit_during_load(holder, loading)
    chat_engine = holder.chat_engine
    if not chat_engine:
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
    # A full collection that scanned all of the model's objects would stall the streams. Closing
    # the model frees its memory without the collector.
    gc.freeze()

    adjusted = chat_engine.envelope.adjusted_tiers
    if adjusted and chat_engine.prompt_builder.markers:
        warn(f"effort tiers adjusted to rise in order and fit the limits: {', '.join(adjusted)}")
    if not settings.api_key and not is_local(settings):
        warn(f"anyone who can reach {settings.host} can use this server: consider --api-key")
    return chat_engine


async def _report_progress(holder: ModelHolder, url: str) -> None:
    """Keeps systemd informed, and tells the user where to look if the load is a long one."""
    notify(f"STATUS={LOADING}")
    await asyncio.sleep(LONG_LOAD_SECONDS)
    # Until its first task begins the model may yet be refused, and that should be the only line.
    while not holder.tracker.current:
        await asyncio.sleep(STATUS_INTERVAL_SECONDS)
    console.print(f"Still loading; {url} shows the progress")
    while True:
        notify(f"STATUS={holder.progress}")
        await asyncio.sleep(STATUS_INTERVAL_SECONDS)


async def _exit_during_load(holder: ModelHolder, loading: asyncio.Task[None]) -> NoReturn:
    """Ends the process in the middle of a load, which gets a moment to delete what it began."""
    notify("STOPPING=1")
    holder.tracker.cancel()
    await asyncio.wait([loading], timeout=UNWIND_SECONDS)
    console.show_cursor()  # A progress bar may have hidden it.
    # An ordinary exit would wait for a thread that may be stuck in a socket or in the engine.
    os._exit(0)


def _set_if_failed(
    loop: asyncio.AbstractEventLoop, event: asyncio.Event, stopped: Future[None]
) -> None:
    """Runs on the engine's thread as it ends."""
    if stopped.exception() and not loop.is_closed():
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
    except (OSError, TypeError) as error:  # A host name that cannot be encoded is a TypeError.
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
    shutdown_trigger: Callable[[], Awaitable[Any]],
) -> None:
    """Serves until `shutdown_trigger` returns, and then until the requests in flight have ended."""
    patch_hypercorn()
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.errorlog = logging.getLogger("hypercorn")
    config.keep_alive_timeout = IDLE_CONNECTION_SECONDS
    config.graceful_timeout = DRAIN_SECONDS + LAST_RESPONSE_SECONDS
    config.backlog = LISTEN_BACKLOG
    app: Any = create_app(settings, holder)
    try:
        await run_hypercorn(app, config, shutdown_trigger=shutdown_trigger, mode="asgi")
    finally:
        await holder.close()
