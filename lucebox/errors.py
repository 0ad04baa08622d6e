"""Failures that a user can act on. Their messages are one line and name the cause."""

from pydantic import ValidationError


class LuceboxError(Exception):
    pass


class CheckpointError(LuceboxError):
    """A model's files are missing, damaged or of a kind that is not supported."""


class EngineError(LuceboxError):
    """The engine refused a call or could not compute a result."""


class OutOfMemoryError(EngineError):
    """The device has no room for it. Something smaller may still fit."""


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
    def __init__(self, prompt_tokens: int, context: int) -> None:
        message = f"a prompt of {prompt_tokens} tokens fills the context of {context}"
        super().__init__(message, code="context_length_exceeded")
        self.prompt_tokens = prompt_tokens
        self.context = context


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The field and the complaint. Of a union's failures, the one that was meant is the deepest,
    or else the one whose type at least was right."""
    problems = error.errors(include_url=False)
    field = problems[0]["loc"][:1]
    problem = max(
        (p for p in problems if p["loc"][:1] == field),
        key=lambda p: (len(p["loc"]), not p["type"].endswith("_type")),
    )
    path = [str(part) for part in problem["loc"] if not _names_a_type(part)]
    return ".".join(path), problem["msg"].removeprefix("Value error, ")


def _names_a_type(part: int | str) -> bool:
    """Whether pydantic added this to a location to tell a union's members apart."""
    return isinstance(part, str) and (
        "[" in part or part in ("str", "int", "bool") or part.startswith("constrained-")
    )
