"""The types of settings, which take values as people type them."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError

from lucebox.errors import LuceboxError, first_problem


def _count(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a whole number")
    match = (
        re.fullmatch(r"\s*(\d+) ?k\s*", value, re.IGNORECASE) if isinstance(value, str) else None
    )
    return int(match[1]) * 1024 if match else value


def _word(value: object) -> object:
    if isinstance(value, bool) and not value:
        return "off"
    return value.strip().lower() if isinstance(value, str) else value


def _words(value: object) -> object:
    if not isinstance(value, str):
        return value
    return [part.strip() for part in value.split(",") if part.strip()]


def _path(path: Path) -> Path:
    try:
        return path.expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{path} is in the home of an unknown user") from None


def curve_points(text: str) -> dict[int, float]:
    """Ratios by length, in rising order of length."""
    words = text.replace(",", " ").split()
    found = [re.fullmatch(r"(\d{1,10}k?):(\d*\.?\d+)", word, re.IGNORECASE) for word in words]
    points = {int(str(_count(match[1]))): float(match[2]) for match in found if match}
    if not 0 < len(points) == len(words) or not all(0 < ratio <= 1 for ratio in points.values()):
        raise ValueError(
            "Input should be TOKENS:RATIO for different lengths, with ratios in (0, 1]"
        )
    return dict(sorted(points.items()))


def _curve(text: str) -> str:
    curve_points(text)
    return text


AnyCase = BeforeValidator(_word)
Count = Annotated[int, BeforeValidator(_count)]  # 32k is 32768
Curve = Annotated[str, AfterValidator(_curve)]
Size = Annotated[ByteSize, BeforeValidator(_word)]  # 2GB, 512MiB
UserPath = Annotated[Path, AfterValidator(_path)]
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]


def counts(flag: str, text: str, most: int) -> tuple[int, ...]:
    shape = Annotated[tuple[Annotated[Count, Field(ge=1, le=most)], ...], Field(min_length=1)]
    try:
        found: tuple[int, ...] = TypeAdapter(shape).validate_python(_words(text))
    except ValidationError as error:
        raise LuceboxError(f"{flag}: {first_problem(error)[1]}") from None
    return found
