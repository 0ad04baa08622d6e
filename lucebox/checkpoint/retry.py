"""Decides whether a failed request to the hub is made again, and waits until it is time."""

import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import Any, TypeVar

from lucebox.errors import CheckpointError
from lucebox.progress import task

ATTEMPTS = 6  # in a row that bring no byte, which makes 31 s of pauses
MAX_PAUSE_SECONDS = 60
MAX_RATE_LIMIT_SECONDS = 16 * 60  # three of the hub's five-minute windows, and a margin
# `"api";r=0;t=55` says that no request remains, and that the window ends in 55 s.
SPENT_QUOTA = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")

T = TypeVar("T")

_rate_limit_patience = ContextVar("rate_limit_patience", default=MAX_RATE_LIMIT_SECONDS)


@contextmanager
def waiting_at_most(seconds: int) -> Iterator[None]:
    """Shortens the wait for rate limits, for downloads that a start can do without."""
    token = _rate_limit_patience.set(seconds)
    try:
        yield
    finally:
        _rate_limit_patience.reset(token)


class UnreachableError(Exception):
    """The hub has not answered once."""


class Retries:
    """Counts failures in a row: those of a listing, or those since a file last grew.

    With `reach_seconds`, it gives up after that long unless the hub has answered, in any way.
    """

    def __init__(self, repository: str, reach_seconds: float | None = None) -> None:
        self._repository = repository
        self._reach_by = time.monotonic() + reach_seconds if reach_seconds else None
        self._failures = 0
        self._rate_limits = 0
        self._rate_limit_seconds = 0

    def call(self, request: Callable[[], T]) -> T:
        """Returns the result of the first attempt that succeeds."""
        while True:
            try:
                result = _call_by(self._reach_by, request) if self._reach_by else request()
            except Exception as error:  # which HTTP library the hub's client uses varies
                self._wait_or_raise(error)
            else:
                self._reach_by = None
                return result

    def _wait_or_raise(self, error: Exception) -> None:
        response = _response_of(error)
        if response is None:
            if isinstance(error, OSError):  # the disk or offline mode; the network's come wrapped
                raise error
            self._back_off(error)
            return
        self._reach_by = None
        asked = _seconds_asked(response.headers)
        if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            self._wait_out_rate_limit(asked)
        elif response.is_server_error or response.status_code == HTTPStatus.REQUEST_TIMEOUT:
            self._back_off(error, at_least=asked or 0)
        else:
            raise error

    def _back_off(self, error: Exception, at_least: int = 0) -> None:
        seconds = min(max(2**self._failures, at_least), MAX_PAUSE_SECONDS)
        self._failures += 1
        if self._reach_by and time.monotonic() + seconds >= self._reach_by:
            raise UnreachableError(describe(error))
        if self._failures == ATTEMPTS:
            raise error
        # Not the error's own words, which may hold a signed URL or a proxy's address.
        reason = f"HTTP {status}" if (status := status_of(error)) else type(error).__name__
        message = f"Trying {self._repository} again in {seconds} s ({reason})"
        with task("retrying", message):
            time.sleep(seconds)

    def _wait_out_rate_limit(self, asked: int | None) -> None:
        seconds = asked or min(2**self._rate_limits, MAX_PAUSE_SECONDS)
        self._rate_limits += 1
        self._rate_limit_seconds += seconds
        if self._rate_limit_seconds > _rate_limit_patience.get():
            when = f"in {math.ceil(asked / 60)} min" if asked else "later"
            raise CheckpointError(
                f"cannot download {self._repository}: the hub is limiting requests (HTTP 429). "
                f"Try again {when}, or set HF_TOKEN for a higher limit"
            )
        message = f"Waiting {seconds} s for the hub's rate limit, to download {self._repository}"
        with task("rate_limited", message):
            time.sleep(seconds)


def _call_by(deadline: float, request: Callable[[], T]) -> T:
    """A socket's time-out would not do: it skips the name look-up, and restarts at each address."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="hub", daemon=True)  # so that exit does not wait
    thread.start()
    thread.join(deadline - time.monotonic())
    if not outcome.done():
        raise UnreachableError("it does not answer")
    return outcome.result()


def _seconds_asked(headers: Mapping[str, str]) -> int | None:
    """Returns the longest wait that `Retry-After` and `RateLimit` ask for, if they ask for any."""
    # The hub rounds the rest of its window down.
    waits = [int(rest) + 1 for rest in SPENT_QUOTA.findall(headers.get("ratelimit", ""))]
    retry_after = headers.get("retry-after", "")
    with suppress(ValueError, OverflowError):
        waits.append(math.ceil(float(retry_after)))
    if then := _timestamp(retry_after):
        now = _timestamp(headers.get("date", "")) or time.time()  # our clock may differ from its
        waits.append(math.ceil(then - now))
    return max(1, *waits) if waits else None


def _timestamp(http_date: str) -> int | None:
    with suppress(ValueError, OverflowError):
        if fields := parsedate_tz(http_date):
            return mktime_tz(fields)
    return None


def _response_of(error: Exception) -> Any:
    return getattr(error, "response", None)


def status_of(error: Exception) -> int | None:
    response = _response_of(error)
    return None if response is None else int(response.status_code)


def describe(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
