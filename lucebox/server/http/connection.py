"""Closes a connection when its client does. Only this module uses private parts of hypercorn.

Hypercorn 0.18 keeps such a socket until the idle timeout. Ours is so long that two new connections
a second would use up the process's file descriptors. pyproject.toml pins hypercorn's minor version,
and tests/server/test_connection.py fails if the parts that are used here change.
"""

import hypercorn.asyncio.run
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.events import Event, Updated


class PromptlyClosedConnection(TCPServer):
    _client_has_left = False

    async def _read_data(self) -> None:
        await super()._read_data()
        self._client_has_left = True
        await self.idle_task.stop()

    async def protocol_send(self, event: Event) -> None:
        if self._client_has_left and isinstance(event, Updated):
            return  # This event would start the idle timer again.
        await super().protocol_send(event)


def patch_hypercorn() -> None:
    """Replaces hypercorn's connection class, for which it has no setting."""
    vars(hypercorn.asyncio.run)["TCPServer"] = PromptlyClosedConnection
