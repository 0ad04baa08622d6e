"""Runs the daemon: it takes the port, serves while the model loads, and stops on a signal."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from lucebox.chat.engine import ChatEngine
from lucebox.console import console, warn
from lucebox.errors import LuceboxError
from lucebox.inventory.describing import abilities_of
from lucebox.inventory.description import Ability
from lucebox.inventory.tables import with_own_table
from lucebox.loader.find import model_for
from lucebox.loader.volume import volume_model, with_volume_draft
from lucebox.machine import share_malloc_arena
from lucebox.runtime.tasks import stopping_error
from lucebox.server.app import create_app
from lucebox.server.dialects.errors import error_response
from lucebox.server.fleet import Fleet, Startup
from lucebox.server.fleet.fleet import UNWIND_SECONDS
from lucebox.server.fleet.holder import LOADING
from lucebox.server.http.access_log import log_entry_of
from lucebox.server.http.body import STALL_SECONDS
from lucebox.server.http.guard import is_local
from lucebox.server.http.server import HttpServer, raise_file_limit
from lucebox.server.introspection.banner import banner
from lucebox.server.introspection.pooling import pooling_banner
from lucebox.server.notify import notify
from lucebox.server.served import ServedModel, load_served
from lucebox.settings import Settings, read_environment

CLOSING_SECONDS = 15  # After a drain, the last step and the disk cache's writes need this long.
LAST_RESPONSE_SECONDS = 0.5  # Once the model is closed, clients get this long to read their 503s.
SECOND_INTERRUPT_SECONDS = 1  # A double press of Ctrl-C still leaves time for the 503s.
LONG_LOAD_SECONDS = 3  # A shorter load says nothing before the banner.
STATUS_INTERVAL_SECONDS = 1  # systemd is told of the load's progress this often.
LISTEN_BACKLOG = 4096
# The loop and the engine give up the GIL dozens of times for one request, and each time wait this
# long for a thread that prepares another. Python's own figure is 5 ms.
GIL_SLICE_SECONDS = 0.0002


def run(settings: Settings, on_listening: Callable[[str], None] | None = None) -> None:
    """`on_listening` is given the daemon's URL, before the model loads."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("lucebox").setLevel(logging.INFO)
    sys.setswitchinterval(GIL_SLICE_SECONDS)
    raise_file_limit()
    share_malloc_arena()
    # This comes first, so that a taken port is reported before a long download.
    listener = listen(settings.host, settings.port)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    if on_listening:
        on_listening(url)
    asyncio.run(_serve_and_exit(settings, listener, url))


async def _serve_and_exit(settings: Settings, listener: socket.socket, url: str) -> NoReturn:
    startup = Startup()
    stopping = _stop_on_signals(startup)
    await serve(
        settings, startup, listener, partial(_load_and_wait, settings, startup, url, stopping)
    )
    if startup.failure:
        raise startup.failure  # Its exit status makes the service restart.
    _exit()


def _stop_on_signals(startup: Startup) -> asyncio.Event:
    """SIGTERM lets the requests in flight end, and SIGINT fails them at once.

    A second SIGINT also gives up on the engine's step and on the disk cache's last writes.
    """
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()

    def interrupt() -> None:
        loop.add_signal_handler(signal.SIGINT, loop.call_later, SECOND_INTERRUPT_SECONDS, _exit)
        startup.start_closing()
        stopping.set()

    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    loop.add_signal_handler(signal.SIGINT, interrupt)
    return stopping


def _exit() -> NoReturn:
    """An ordinary exit would wait for threads that may be stuck in a socket or in native code."""
    console.show_cursor()  # A progress bar may have hidden it.
    os._exit(0)


async def _load_and_wait(
    settings: Settings, startup: Startup, url: str, stopping: asyncio.Event
) -> None:
    """Loads the model, and returns when a signal or a failure makes it time to stop."""

    async def load_and_announce() -> None:
        await startup.load(partial(_load, settings))
        if startup.fleet and not stopping.is_set():
            _announce(startup.fleet, url)  # at once, since a keep-alive of 0 unloads the model

    stopped = asyncio.create_task(stopping.wait())
    loading = asyncio.create_task(load_and_announce())
    reporting = asyncio.create_task(_report_progress(startup, url))
    await asyncio.wait([loading, stopped], return_when=asyncio.FIRST_COMPLETED)
    reporting.cancel()
    fleet = startup.fleet
    if stopping.is_set() or not fleet:
        notify("STOPPING=1")
        startup.start_closing()
        await asyncio.wait([loading], timeout=UNWIND_SECONDS)
        return

    loading.result()
    crashed = asyncio.create_task(fleet.default_crashed.wait())
    crashed.add_done_callback(lambda _: startup.start_closing())
    await _wait_for_any(None, stopped, startup.closing_began.wait())
    stop_seconds = settings.drain_delay + settings.drain_timeout + CLOSING_SECONDS
    notify(
        "STOPPING=1",
        "STATUS=Finishing the requests in flight",
        f"EXTEND_TIMEOUT_USEC={stop_seconds * 1_000_000}",
    )


def _announce(fleet: Fleet, url: str) -> None:
    served = fleet.default.model
    assert served
    console.print(
        banner(served, url) if isinstance(served, ChatEngine) else pooling_banner(served, url)
    )
    notify("READY=1", f"STATUS=Serving {served.name} on {url}")


def _load(settings: Settings) -> tuple[Settings, ServedModel]:
    """Also returns the settings that would load the same model again."""
    in_image = read_environment().in_image
    model = volume_model(settings) if in_image else model_for(settings)
    settings = with_own_table(settings.model_copy(update={"model": model}), may_ask_hub=True)
    if in_image:  # A table may have put another model in place of its name.
        settings = with_volume_draft(settings)
    served = load_served(settings)
    gc.freeze()  # A full collection that scanned all of the model's objects would stall streams.

    adjusted = served.envelope.adjusted_tiers if isinstance(served, ChatEngine) else None
    if adjusted and Ability.THINKING in abilities_of(served):
        warn(f"effort tiers adjusted to rise in order and fit the limits: {', '.join(adjusted)}")
    if not settings.api_key and not is_local(settings):
        warn(f"anyone who can reach {settings.host} can use this server: consider --api-key")
    return settings, served


async def _report_progress(startup: Startup, url: str) -> None:
    """Keeps systemd informed, and tells the user where to look if the load is a long one."""
    notify(f"STATUS={LOADING}")
    await asyncio.sleep(LONG_LOAD_SECONDS)
    # Until its first task begins the model may yet be refused, and that should be the only line.
    while not startup.tracker.current:
        await asyncio.sleep(STATUS_INTERVAL_SECONDS)
    console.print(f"Still loading; {url} shows the progress")
    while True:
        notify(f"STATUS={startup.progress}")
        await asyncio.sleep(STATUS_INTERVAL_SECONDS)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel drops a client that has stopped reading, which cancels its work.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
        listener.bind((host, port))
        listener.listen(LISTEN_BACKLOG)
    except (OSError, TypeError) as error:  # A host name that cannot be encoded is a TypeError.
        listener.close()
        reason = error.strerror if isinstance(error, OSError) else error
        raise LuceboxError(
            f"cannot listen on {host}:{port}: {reason}; see --host and --port"
        ) from None
    return listener


async def serve(
    settings: Settings,
    startup: Startup,
    listener: socket.socket,
    shutdown_trigger: Callable[[], Awaitable[Any]],
) -> None:
    """Serves until `shutdown_trigger` returns, and then drains, unless the model is closing."""
    server = HttpServer(create_app(settings, startup), listener)
    try:
        await shutdown_trigger()
        startup.is_draining = True
        # A router sends requests until it has seen /health fail, so the port stays open for now.
        await _wait_for_any(settings.drain_delay, startup.closing_began.wait())
    finally:
        await server.close()
        await _wait_for_any(
            settings.drain_timeout, server.wait_closed(), startup.closing_began.wait()
        )
        server.interrupt(_stopping_response)
        try:
            await startup.close()
        finally:
            await _wait_for_any(LAST_RESPONSE_SECONDS, server.wait_closed())
            server.drop_connections()
            await _wait_for_any(LAST_RESPONSE_SECONDS, server.wait_closed())


async def _wait_for_any(timeout: float | None, *waits: Awaitable[Any]) -> None:
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()


def _stopping_response(scope: Scope) -> Response | None:
    """Returns the 503 for a request that has not reached the engine, which fails the others."""
    entry = log_entry_of(scope)
    if entry.generation:
        return None
    response = error_response(Request(scope), stopping_error())
    entry.status = response.status_code
    return response
