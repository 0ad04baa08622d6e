"""Decides whether a failed request to the hub is made again, and waits until it is time."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import Any, TypeVar

from lucebox.background import in_background
from lucebox.errors import CheckpointError
from lucebox.progress import task

MAX_ATTEMPTS = 6  # So many failures in a row, with 31 s of pauses between them, end a download.
MAX_PAUSE_SECONDS = 60
HURRIED_TIMEOUT_SECONDS = 3  # for each answer
HURRIED_TOTAL_SECONDS = 30
MAX_RATE_LIMIT_SECONDS = 16 * 60  # This covers three of the hub's five-minute windows.
# `"api";r=0;t=55` says that no request remains, and that the window ends in 55 s.
SPENT_QUOTA = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")

T = TypeVar("T")

_max_rate_limit_wait = ContextVar("max_rate_limit_wait", default=MAX_RATE_LIMIT_SECONDS)
_hurried_until: ContextVar[float | None] = ContextVar("hurried_until", default=None)


@contextmanager
def waiting_at_most(seconds: int) -> Iterator[None]:
    """Shortens the wait for rate limits, for downloads that a start can do without."""
    token = _max_rate_limit_wait.set(seconds)
    try:
        yield
    finally:
        _max_rate_limit_wait.reset(token)


@contextmanager
def in_a_hurry() -> Iterator[None]:
    """Bounds the whole wait and retries nothing, for a start that has done without the download."""
    token = _hurried_until.set(time.monotonic() + HURRIED_TOTAL_SECONDS)
    try:
        yield
    finally:
        _hurried_until.reset(token)


def timeout_or(usual_seconds: float) -> float:
    """Returns how long the hub may be silent."""
    return HURRIED_TIMEOUT_SECONDS if _hurried_until.get() else usual_seconds


def require_time() -> None:
    deadline = _hurried_until.get()
    if deadline and time.monotonic() >= deadline:
        raise HubError(f"a start waits only {HURRIED_TOTAL_SECONDS} s for this download")


class HubError(CheckpointError):
    """A file could not be had from the hub, which says nothing about the file itself."""


class NoAnswerError(HubError):
    """The failure is not one that the hub has sent."""


class UnreachableError(Exception):
    """The hub has not answered once."""


class Retries:
    """Counts failures in a row: those of a listing, or those since a file last grew.

    With `connect_timeout`, it gives up after so many seconds unless the hub has sent any response.
    """

    def __init__(self, repository: str, connect_timeout: float | None = None) -> None:
        self._repository = repository
        self._connect_deadline = time.monotonic() + connect_timeout if connect_timeout else None
        self._failures = 0
        self._rate_limits = 0
        self._rate_limit_seconds = 0

    def call(self, request: Callable[[], T]) -> T:
        """Returns the result of the first attempt that succeeds."""
        while True:
            try:
                if self._connect_deadline:
                    result = _call_with_deadline(self._connect_deadline, request)
                else:
                    result = request()
            except Exception as error:  # The hub's client changes its HTTP library at times.
                self._wait_or_raise(error)
            else:
                self._connect_deadline = None
                return result

    def _wait_or_raise(self, error: Exception) -> None:
        response = _response_of(error)
        if _hurried_until.get():
            raise error
        if response is None:
            # Network errors come wrapped, so a bare OSError is from the disk or offline mode.
            if isinstance(error, OSError):
                raise error
            self._back_off(error)
            return
        self._connect_deadline = None
        retry_after = _retry_after_seconds(response.headers)
        if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            self._wait_out_rate_limit(retry_after)
        elif response.is_server_error or response.status_code == HTTPStatus.REQUEST_TIMEOUT:
            self._back_off(error, at_least=retry_after or 0)
        else:
            raise error

    def _back_off(self, error: Exception, at_least: int = 0) -> None:
        seconds = min(max(2**self._failures, at_least), MAX_PAUSE_SECONDS)
        self._failures += 1
        if self._connect_deadline and time.monotonic() + seconds >= self._connect_deadline:
            raise UnreachableError(summarize(error))
        if self._failures == MAX_ATTEMPTS:
            raise error
        # The error's own message is not shown, as it may hold a signed URL or a proxy's address.
        status = status_of(error)
        reason = f"HTTP {status}" if status else type(error).__name__
        message = f"Trying {self._repository} again in {seconds} s ({reason})"
        with task("retrying", message):
            time.sleep(seconds)

    def _wait_out_rate_limit(self, retry_after: int | None) -> None:
        seconds = retry_after or min(2**self._rate_limits, MAX_PAUSE_SECONDS)
        self._rate_limits += 1
        self._rate_limit_seconds += seconds
        if self._rate_limit_seconds > _max_rate_limit_wait.get():
            when = f"in {math.ceil(retry_after / 60)} min" if retry_after else "later"
            raise HubError(
                f"cannot download {self._repository}: the hub is limiting requests (HTTP 429). "
                f"Try again {when}, or set HF_TOKEN for a higher limit"
            )
        message = f"Waiting {seconds} s for the hub's rate limit, to download {self._repository}"
        with task("rate_limited", message):
            time.sleep(seconds)


def _call_with_deadline(deadline: float, request: Callable[[], T]) -> T:
    """Runs `request` on a thread, and gives up on it at the deadline.

    A socket's timeout would not do: it skips the name look-up, and restarts at each address.
    """
    outcome = in_background(request, "hub")
    wait([outcome], max(0, deadline - time.monotonic()))
    if not outcome.done():
        raise UnreachableError("it does not answer")
    return outcome.result()


def _retry_after_seconds(headers: Mapping[str, str]) -> int | None:
    """Returns the longest wait that `Retry-After` and `RateLimit` ask for, if they ask for any."""
    # The hub rounds the rest of its window down.
    waits = [int(rest) + 1 for rest in SPENT_QUOTA.findall(headers.get("ratelimit", ""))]
    retry_after = headers.get("retry-after", "")
    with suppress(ValueError, OverflowError):
        waits.append(math.ceil(float(retry_after)))
    if retry_time := _timestamp(retry_after):
        now = _timestamp(headers.get("date", "")) or time.time()  # The hub's clock may differ.
        waits.append(math.ceil(retry_time - now))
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


def summarize(error: Exception) -> str:
    """Returns the first line of an error's message, or else the name of its type."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
