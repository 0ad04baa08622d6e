"""Tells systemd how the daemon is doing, if that is what started it."""

import socket
from contextlib import suppress

from lucebox.settings import read_environment


def notify(*assignments: str) -> None:
    """Sends assignments such as READY=1, as sd_notify does."""
    address = read_environment().notify_socket
    if not address:
        return
    if address.startswith("@"):  # This is how systemd writes an abstract socket's leading NUL.
        address = "\0" + address[1:]
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.sendto("\n".join(assignments).encode(), address)
