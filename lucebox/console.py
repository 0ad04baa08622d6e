"""Prints warnings and progress. They go to stderr, so that stdout holds only results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console


class _Console(Console):
    """This console drops a failed write, since a log on a full disk is no reason to stop.

    It overrides a private method of rich, the one that every write passes through. rich has no
    public hook for that, and tests/test_console.py fails if the method changes.
    """

    def _write_buffer(self) -> None:
        with suppress(OSError):
            super()._write_buffer()


console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def warn(message: str) -> None:
    console.print(f"lucebox: warning: {message}", style="yellow")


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
