"""Failures that a user can act on. Their messages are one line and name the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pydantic import ValidationError


class LuceboxError(Exception):
    """The command line prints this error as one line, with no traceback."""


class CheckpointError(LuceboxError):
    """A model's files are missing, damaged or of a kind that is not supported."""


class EngineError(LuceboxError):
    """The engine refused a call or could not compute a result."""

    gpu: str | None = None  # If one is known to be at fault, a load may go on with the others.


class OutOfMemoryError(EngineError):
    """The device could not allocate what was asked for. Something smaller may still fit."""


@contextmanager
def blaming(device: str) -> Iterator[None]:
    """Puts the engine's errors down to a GPU, unless an inner block has named one."""
    try:
        yield
    except EngineError as error:
        if device != "cpu":
            error.gpu = error.gpu or device
        raise


class RequestError(LuceboxError):
    """A request cannot be served as it stands."""

    def __init__(
        self, message: str, param: str | None = None, *, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


class ContextOverflowError(RequestError):
    def __init__(self, prompt_tokens: int, context: int, *, is_whole_count: bool = True) -> None:
        message = f"a prompt of {prompt_tokens} tokens fills the context of {context}"
        super().__init__(message, code="context_length_exceeded")
        self.prompt_tokens = prompt_tokens
        self.context = context
        self.is_whole_count = is_whole_count


class ValidationProblem(NamedTuple):
    field: str  # a dotted path, such as messages.0.role
    message: str


def first_problem(error: ValidationError) -> ValidationProblem:
    """Returns the problem to report, from the first field that failed.

    A union fails once for each member. The member that the user meant is the one that failed
    deepest in the value, or else the one whose type was right.
    """
    problems = error.errors(include_url=False)
    first_field = problems[0]["loc"][:1]
    meant = max(
        (problem for problem in problems if problem["loc"][:1] == first_field),
        key=lambda problem: (len(problem["loc"]), not problem["type"].endswith("_type")),
    )
    path = [str(part) for part in meant["loc"] if not _names_a_type(part)]
    return ValidationProblem(".".join(path), meant["msg"].removeprefix("Value error, "))


def _names_a_type(part: int | str) -> bool:
    """Tells whether pydantic added this part to a location to tell a union's members apart."""
    return isinstance(part, str) and (
        "[" in part or part in ("str", "int", "bool") or part.startswith("constrained-")
    )
