"""These helpers say what a client may be told of an exception, in any dialect."""

from lucebox.errors import LuceboxError, RequestError
from lucebox.progress import Progress

RETRY_HEADERS = {"retry-after": "5"}  # A 503 asks the client to try again after these seconds.


class StillLoadingError(RequestError):
    def __init__(self, progress: Progress) -> None:
        message = f"the model is not ready yet. {progress}"
        super().__init__(message, code="model_loading", status=503)


def status_of(error: Exception) -> int:
    return error.status if isinstance(error, RequestError) else 500


def message_of(error: Exception) -> str:
    """Hides the text of an unexpected exception, which may quote a prompt or a local path."""
    if isinstance(error, LuceboxError):
        return str(error)
    return "internal error: see the server's log"
