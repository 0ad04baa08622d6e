"""Each daemon records its address in LUCEBOX_HOME, so that commands find it on any port.

A daemon holds a lock on its record. The kernel drops that however the daemon ends, so a record that
is not locked is stale, and nobody is sent to whatever has taken its port since.
"""

import fcntl
import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from lucebox.files import locked
from lucebox.settings import read_environment

SUFFIX = ".json"
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
NETWORK_NAMESPACE = Path("/proc/self/ns/net")


class Record(BaseModel):
    host: str
    port: int
    network: str  # where that address holds
    is_temporary: bool  # It serves one command, and ends with that.


def write_record(host: str, port: int, *, is_temporary: bool) -> None:
    """Also removes the stale records. A home that cannot be written is no reason not to serve."""
    record = Record(host=host, port=port, network=_this_network(), is_temporary=is_temporary)
    with suppress(OSError), locked(_folder()):
        for path in _paths():
            if not _is_locked(path):
                path.unlink()
        descriptor, _ = tempfile.mkstemp(SUFFIX, dir=_folder())  # It stays open for good.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, record.model_dump_json().encode())


def live_records() -> list[Record]:
    """Returns those of the daemons that are running here, by their ports."""
    records = []
    for path in _paths():
        with suppress(OSError, ValidationError):
            if _is_locked(path):
                records.append(Record.model_validate_json(path.read_bytes()))
    network = _this_network()
    reachable = [record for record in records if record.network == network]
    return sorted(reachable, key=lambda record: record.port)


def _this_network() -> str:
    """Other machines and containers may share the home, but their ports are not ours."""
    with suppress(OSError):
        return f"{BOOT_ID.read_text().strip()} {NETWORK_NAMESPACE.readlink()}"
    return socket.gethostname()


def _folder() -> Path:
    return read_environment().home / "run"


def _paths() -> list[Path]:
    return list(_folder().glob(f"*{SUFFIX}"))


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
