"""Tells the client and the log which parts of a request were accepted but are not served."""

import logging
import threading
from collections.abc import Callable, Iterable

from cachetools import TTLCache
from starlette.responses import Response

WARNING_HEADER = "lucebox-warning"
# With these two the header stays under 4 kB, which is all that nginx allows by default.
MAX_WARNINGS = 12
MAX_WARNING_CHARACTERS = 200
MAX_REMEMBERED = 1024
REPEAT_SECONDS = 3600  # An agent earns the same warnings on every turn.

# This adds to a warning what only the log may show, such as a path.
Explain = Callable[[str], str]

log = logging.getLogger(__name__)

_recently_logged: TTLCache[str, bool] = TTLCache(MAX_REMEMBERED, REPEAT_SECONDS)
_lock = threading.Lock()


def report_warnings(sentences: Iterable[str], response: Response, explain: Explain) -> None:
    warnings = list(dict.fromkeys(map(_printable, sentences)))
    if not warnings:
        return
    if len(warnings) > MAX_WARNINGS:
        warnings[MAX_WARNINGS:] = [f"{len(warnings) - MAX_WARNINGS} more warnings are left out"]
    response.headers[WARNING_HEADER] = "; ".join(warnings)
    for warning in warnings:
        _log_unless_recent(explain(warning))


def _printable(sentence: str) -> str:
    """A sentence may quote a name that the client chose, of any length and any characters."""
    text = sentence.encode("unicode_escape").decode()
    if len(text) > MAX_WARNING_CHARACTERS:
        half = MAX_WARNING_CHARACTERS // 2
        text = f"{text[:half]}...{text[-half:]}"
    return text.strip()


def _log_unless_recent(warning: str) -> None:
    with _lock:
        if warning in _recently_logged:
            return
        _recently_logged[warning] = True
    log.warning("%s", warning)
