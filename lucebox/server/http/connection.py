"""Closes a connection when its client does.

Hypercorn 0.18 keeps the socket until the idle time-out, and ours is so long that two new
connections a second would use up the process's file descriptors.
"""

import hypercorn.asyncio.run
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.events import Event, Updated


class _Connection(TCPServer):
    _client_has_left = False

    async def _read_data(self) -> None:
        await super()._read_data()
        self._client_has_left = True
        await self.idle_task.stop()

    async def protocol_send(self, event: Event) -> None:
        if not (self._client_has_left and isinstance(event, Updated)):  # which restarts the wait
            await super().protocol_send(event)


def close_connections_promptly() -> None:
    vars(hypercorn.asyncio.run)["TCPServer"] = _Connection
