"""What the user sees while lucebox works. It all goes to stderr, so stdout is only results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console


class _Console(Console):
    def _write_buffer(self) -> None:
        with suppress(OSError):  # a log on a full disk is no reason to stop
            super()._write_buffer()


console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def warn(message: str) -> None:
    console.print(f"lucebox: warning: {message}", style="yellow")


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar."""
    from rich.progress import Progress  # a warm start shows no bar, and need not import one

    if not console.is_terminal:
        console.print(f"{description}...")
    with Progress(console=console) as progress:
        task = progress.add_task(description, total=total)
        yield lambda amount: progress.advance(task, amount)
