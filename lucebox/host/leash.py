"""`leash.py PID COMMAND...` becomes the command, which is killed when its parent PID ends.

Popen's preexec_fn could do that, but it runs Python's fork hooks, and they swallow a Ctrl-C.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1


def leashed(*command: str) -> list[str]:
    return [sys.executable, "-I", __file__, str(os.getpid()), *command]


if __name__ == "__main__":
    _, parent, *words = sys.argv
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(parent):  # or it has ended already
        os.execv(words[0], words)
