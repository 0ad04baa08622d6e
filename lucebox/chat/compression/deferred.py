"""Generations that start once their prompt has been compressed."""

import logging
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

from lucebox.chat.reply import Sink
from lucebox.errors import LuceboxError
from lucebox.runtime.compression.scorer import IsCancelled
from lucebox.runtime.job import Job

# Not the server's own threads, which every request needs. These mostly wait for the engine.
_threads = ThreadPoolExecutor(8, "compression")

log = logging.getLogger(__name__)


class Deferred:
    """Is cancelled as a job is, before its jobs exist or after."""

    def __init__(self, start: Callable[[IsCancelled], list[Job]], sink: Sink) -> None:
        self._jobs: list[Job] = []
        self._cancelled = False
        _threads.submit(self._run, start, sink)

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    @cancelled.setter
    def cancelled(self, cancelled: bool) -> None:
        self._cancelled = cancelled
        for job in self._jobs:
            job.cancelled = cancelled

    def _run(self, start: Callable[[IsCancelled], list[Job]], sink: Sink) -> None:
        try:
            if not self._cancelled:
                self._jobs = start(lambda: self._cancelled)
            if self._cancelled:  # perhaps while they were being made
                self.cancelled = True
        except CancelledError:
            pass
        except Exception as error:
            log.error("compression failed: %s", error, exc_info=not isinstance(error, LuceboxError))
            sink(error)
