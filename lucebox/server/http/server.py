"""Accepts connections, as many as the file limit has room for, and ends them when told to."""

import asyncio
import errno
import heapq
import logging
import resource
import socket
import time
from contextlib import suppress

from starlette.types import ASGIApp

from lucebox.server.http.connection import Connection
from lucebox.server.http.exchange import Refusal

MAX_CONNECTIONS = 4096
WANTED_FILE_LIMIT = 65536
RESERVED_FILES = 128  # for the model, the disk cache, downloads and child processes
LEAST_IDLE_SECONDS = 0.05  # A connection gets this long to send its request, or its next piece.
RETRY_SECONDS = 0.05  # While all connections are busy, one to drop is looked for this often.
CONNECTIONS_PER_DROP = 8  # One in so many goes at a time, since finding them takes a look at all.
OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)

log = logging.getLogger(__name__)


def raise_file_limit() -> None:
    """The usual soft limit of 1024 is there for `select`, which the daemon does not use."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):  # A sandbox may forbid this.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED_FILE_LIMIT)), hard))


def _connection_limit() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(MAX_CONNECTIONS, max(files - RESERVED_FILES, files // 2))


class HttpServer:
    """Serves from the moment that it is made.

    It does its own accepting, because asyncio's server takes a whole backlog whatever the limit.
    """

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        self._app = app
        self._listener = listener
        self._connections: dict[Connection, asyncio.Task[None]] = {}
        self._has_warned = False
        listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    async def close(self) -> None:
        """Closes the port and the idle connections. The others close as their requests end."""
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        for connection in list(self._connections):
            await connection.finish()

    async def wait_closed(self) -> None:
        if self._connections:
            await asyncio.wait(self._connections.values())

    def interrupt(self, refusal: Refusal) -> None:
        """Answers with `refusal` the requests whose responses have not begun."""
        for connection in self._connections:
            connection.interrupt(refusal)

    def drop_connections(self) -> None:
        for connection in self._connections:
            connection.drop()

    async def _accept(self) -> None:
        while True:
            await self._wait_for_newcomer()
            room = _connection_limit() - len(self._connections)
            if room <= 0:
                await self._drop_idlest()
                continue
            try:
                for _ in range(room):
                    self._start(self._listener.accept()[0])
            except BlockingIOError:
                pass
            except OSError as error:
                if error.errno in OUT_OF_FILES:  # Something else has taken more than the reserve.
                    await self._drop_idlest()
                else:
                    await asyncio.sleep(RETRY_SECONDS)

    async def _wait_for_newcomer(self) -> None:
        loop = asyncio.get_running_loop()
        has_newcomer = asyncio.Event()
        loop.add_reader(self._listener, has_newcomer.set)
        try:
            await has_newcomer.wait()
        finally:
            loop.remove_reader(self._listener)

    def _start(self, client_socket: socket.socket) -> None:
        connection = Connection(self._app, client_socket)
        task = asyncio.create_task(connection.run())
        self._connections[connection] = task
        task.add_done_callback(lambda _: self._connections.pop(connection))

    async def _drop_idlest(self) -> None:
        """Makes room, or pauses if no connection is idle. The newcomer waits in the backlog."""
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%d connections are open, which is the limit: from now on the idlest make way for "
                "new ones, which wait if none is idle",
                len(self._connections),
            )
        idlest = self._idlest()
        for connection in idlest:
            connection.drop()
        if idlest:
            tasks = [self._connections[connection] for connection in idlest]
            await asyncio.wait(tasks, timeout=RETRY_SECONDS)
        else:
            await asyncio.sleep(RETRY_SECONDS)

    def _idlest(self) -> list[Connection]:
        latest = time.monotonic() - LEAST_IDLE_SECONDS
        idle_since = {
            connection: since
            for connection in self._connections
            if (since := connection.idle_since) is not None and since <= latest
        }
        # A paused upload waits for the server, so it goes only if its kind crowds out the others.
        paused = {connection for connection in idle_since if connection.is_paused}
        if len(paused) <= len(self._connections) // 2:
            for connection in paused:
                del idle_since[connection]
        count = 1 + len(self._connections) // CONNECTIONS_PER_DROP
        oldest = heapq.nsmallest(count, idle_since, key=idle_since.__getitem__)
        return [each for each in oldest if each in paused or not each.has_input()]
