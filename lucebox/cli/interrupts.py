"""Makes Ctrl-C end a command quietly. Until this is imported it cannot, so it imports little."""

import os
import signal
import sys
from types import FrameType

INTERRUPTED_STATUS = 128 + signal.SIGINT


def handle_interrupts(*, is_daemon: bool) -> None:
    """The daemon has nothing to clean up until it sets its own handlers, and a stop is no error."""
    if is_daemon:
        signal.signal(signal.SIGINT, _exit_with_success)
        signal.signal(signal.SIGTERM, _exit_with_success)
    elif signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # A background job ignores it.
        signal.signal(signal.SIGINT, _interrupt)
    sys.unraisablehook = _exit_if_interrupted
    # lucebox.sh blocks this while Python starts.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def stop_handling_interrupts() -> None:
    """From now on Ctrl-C kills the process, which may yet wait for its threads."""
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _exit_with_success(number: int, frame: FrameType | None) -> None:
    os._exit(0)


def _interrupt(number: int, frame: FrameType | None) -> None:
    # Libraries turn an exception in their import into another, or lose it.
    if _is_importing(frame):
        os._exit(INTERRUPTED_STATUS)
    raise KeyboardInterrupt


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _exit_if_interrupted(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python would print an interrupt that lands in a finalizer, and go on."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        os._exit(INTERRUPTED_STATUS)
    sys.__unraisablehook__(unraisable)
