"""The entry point of `lucebox`. It takes over Ctrl-C first, since the imports take a second."""

import sys

from lucebox.cli.interrupts import INTERRUPTED_STATUS, handle_interrupts, stop_handling_interrupts


def main() -> None:
    try:
        try:
            handle_interrupts(is_daemon=sys.argv[1:2] == ["serve"])
            from lucebox.cli.app import run

            run()
        finally:
            stop_handling_interrupts()
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED_STATUS) from None
