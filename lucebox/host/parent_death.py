"""`parent_death.py PID COMMAND...` executes the command, which is killed when its parent PID ends.

Popen's preexec_fn could set the signal, but it runs Python's fork hooks, which swallow a Ctrl-C.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1


def with_parent_death_signal(argv: list[str]) -> list[str]:
    return [sys.executable, "-I", __file__, str(os.getpid()), *argv]


def _main() -> None:
    _, parent_pid, *argv = sys.argv
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # The parent may have ended before the signal was set.
    if os.getppid() == int(parent_pid):
        os.execv(argv[0], argv)


if __name__ == "__main__":
    _main()
