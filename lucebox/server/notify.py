"""Tells systemd how the daemon is doing, if that is what started it."""

import socket
from contextlib import suppress

from lucebox.settings import Process


def notify(*assignments: str) -> None:
    if address := Process().notify_socket:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            is_abstract = address.startswith("@")
            channel.sendto(
                "\n".join(assignments).encode(), "\0" + address[1:] if is_abstract else address
            )
