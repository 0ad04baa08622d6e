"""Runs a peer's script in the peer's own Python. It answers each line of JSON with another."""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

AskPeer = Callable[..., dict[str, Any]]  # Its keywords are the job's fields.


@contextmanager
def peer_process(python: str, script: str, *arguments: object) -> Iterator[AskPeer]:
    argv = [python, str(Path(__file__).with_name(script)), *map(str, arguments)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def ask(**job: object) -> dict[str, Any]:
            print(json.dumps(job), file=peer.stdin, flush=True)
            if not (line := peer.stdout and peer.stdout.readline()):
                raise SystemExit(f"{script} failed")
            return dict(json.loads(line))

        yield ask
