import io
import sys
from pathlib import Path

from lucebox.console import warn


def test_a_log_on_a_full_disk_stops_nothing(capsys, monkeypatch):
    """The console relies on a private method of rich for this."""
    with Path("/dev/full").open("wb", buffering=0) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", io.TextIOWrapper(full, write_through=True))
        warn("the disk is full")
    warn("there is room again")
    assert "there is room again" in capsys.readouterr().err
