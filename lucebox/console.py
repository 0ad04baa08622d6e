"""Prints warnings and progress. They go to stderr, so that stdout holds only results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache

from rich.console import Console


class _Console(Console):
    """This console drops a failed write, since a log on a full disk is no reason to stop.

    It overrides a private method of rich, the one that every write passes through. rich has no
    public hook for that, and tests/test_console.py fails if the method changes.
    """

    def _write_buffer(self) -> None:
        with suppress(OSError):
            super()._write_buffer()


WARNING_PREFIX = "lucebox: warning: "

console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


_is_muted = ContextVar("is_muted", default=False)


def warn(message: str) -> None:
    if not _is_muted.get():
        console.print(WARNING_PREFIX + message, style="yellow")


_warn_if_new = cache(warn)


def warn_once(message: str) -> None:
    """A muted warning does not count as given."""
    if not _is_muted.get():
        _warn_if_new(message)


@contextmanager
def muted_warnings() -> Iterator[None]:
    """Other threads still warn."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def printable(text: str) -> str:
    """A server or a file must not be able to send escape sequences to the terminal."""
    return "".join(filter(str.isprintable, " ".join(text.split())))


@contextmanager
def progress_bar(
    description: str, total: int | None, done: int = 0
) -> Iterator[Callable[[int], None]]:
    """Prints the description, and on a terminal a bar. Yields a function that advances the bar."""
    console.print(f"{description}...")
    if total is None or not console.is_terminal:
        yield lambda _: None
        return

    from rich import progress  # a warm start shows no bar, and need not import one

    columns = [progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()]
    with progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(description, total=total, completed=done)
        yield lambda amount: bar.advance(task, amount)
