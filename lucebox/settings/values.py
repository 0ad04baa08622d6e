"""The types of settings, which take values as people type them."""

import math
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from lucebox.errors import LuceboxError, first_problem

FOREVER = -1
FOREVER_SECONDS = 1e9  # A longer time is for ever too.
LONGEST_DURATION_TEXT = 64
KILO_NUMBER = re.compile(r"\s*(\d+) ?k\s*", re.IGNORECASE)
CURVE_POINT = re.compile(r"(?P<tokens>\d{1,10}k?):(?P<ratio>\d*\.?\d+)", re.IGNORECASE)
SIZE = re.compile(r"\d*\.?\d+\s*[a-z]*")
DURATION_PART = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-zµμ]+)\s*")
UNIT_SECONDS = {
    **{"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3},
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
DEVICE = re.compile(r"cpu|cuda:(?P<index>\d{1,3})")


def expand_kilo(value: object) -> object:
    if isinstance(value, bool):  # pydantic would take true for 1
        raise ValueError("Input should be a whole number")
    if isinstance(value, str) and (match := KILO_NUMBER.fullmatch(value)):
        return int(match[1]) * 1024
    return value


def _lower_case(value: object) -> object:
    if value is False:  # people write `speculation = false` in config.toml
        return "off"
    return value.strip().lower() if isinstance(value, str) else value


def _split_at_commas(value: object) -> object:
    if not isinstance(value, str):
        return value
    return [part.strip() for part in value.split(",") if part.strip()]


def _items(value: object) -> list[object]:
    """Takes one value, a TOML array, or text with commas or spaces between its items."""
    if isinstance(value, str):
        return list(value.replace(",", " ").split())
    return list(value) if isinstance(value, list | tuple) else [value]


def _device_list(value: object) -> str:
    """Returns the list in its one spelling, such as `cuda:0,cpu`."""
    items = [str(item).strip().lower() for item in _items(value)]
    if items in (["auto"], ["auto:0"]):
        return items[0]
    names = []
    for item in items or [""]:
        match = DEVICE.fullmatch(item)
        if not match:
            raise ValueError("Input should be auto, cpu, cuda:N or a list such as cuda:0,cuda:1")
        name = f"cuda:{int(match['index'])}" if match["index"] else item
        if name in names:
            raise ValueError(f"{name} is listed twice")
        names.append(name)
    return ",".join(names)


def _size(value: object) -> object:
    """pydantic reads only the start of a text, and would take 40% or 1,5GB for a few bytes."""
    value = _lower_case(value)
    if not isinstance(value, str):
        return value
    if not SIZE.fullmatch(value):
        raise ValueError("Input should be a size such as 2GB or 512MiB")
    return f"{value}b" if value.endswith(("k", "m", "g", "t")) else value


def _size_or_auto(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        text = str(value).strip().lower()  # As text, true is no size.
        return validate(text if text == "auto" else _size(text))
    except ValueError:
        raise ValueError("Input should be auto, or a size such as 4GB") from None


def _seconds(value: object) -> float:
    """Takes seconds, or a text such as `1h30m`. Any negative one means for ever, and gives -1."""
    text = str(value).strip().lower()
    if text in ("forever", "for ever"):
        return FOREVER
    try:
        seconds = float(text)
    except ValueError:
        seconds = _sum_of_units(text)
    if math.isnan(seconds):
        raise ValueError("Input should be seconds, a time such as 5m or 1h30m, or -1 for ever")
    return abs(seconds) if 0 <= seconds < FOREVER_SECONDS else FOREVER


def _sum_of_units(text: str) -> float:
    """Returns NaN for a text that is no duration."""
    magnitude = text[1:] if text.startswith(("-", "+")) else text
    if not 0 < len(magnitude) < LONGEST_DURATION_TEXT or DURATION_PART.sub("", magnitude):
        return math.nan
    parts = DURATION_PART.findall(magnitude)
    seconds = sum(float(number) * UNIT_SECONDS.get(unit, math.nan) for number, unit in parts)
    return -seconds if text.startswith("-") else seconds


def _duration_text(seconds: float) -> str:
    """Returns such as `1h30m`, which reads back as the same time."""
    if seconds == FOREVER:
        return "forever"
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    parts = {
        "h": f"{hours:.0f}",
        "m": f"{minutes:.0f}",
        "s": f"{seconds:f}".rstrip("0").rstrip("."),
    }
    return "".join(f"{number}{unit}" for unit, number in parts.items() if number != "0") or "0s"


def _expand_path(path: Path) -> Path:
    try:
        return path.expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{path} is in the home of an unknown user") from None


def curve_points(text: str) -> dict[int, float]:
    """Returns the ratios of a curve such as `10k:0.5,40k:0.2`, in rising order of length."""
    parts = text.replace(",", " ").split()
    points = {}
    for part in parts:
        match = CURVE_POINT.fullmatch(part)
        if match and 0 < float(match["ratio"]) <= 1:
            tokens = int(str(expand_kilo(match["tokens"])))
            points[tokens] = float(match["ratio"])
    if not parts or len(points) < len(parts):
        raise ValueError(
            "Input should be TOKENS:RATIO for different lengths, with ratios in (0, 1]"
        )
    return dict(sorted(points.items()))


def _check_curve(text: str) -> str:
    curve_points(text)
    return text


AnyCase = BeforeValidator(_lower_case)
Curve = Annotated[str, AfterValidator(_check_curve)]
DeviceList = Annotated[str, BeforeValidator(_device_list)]
Duration = Annotated[
    float, BeforeValidator(_seconds), PlainSerializer(_duration_text, when_used="json")
]
HumanBytes = Annotated[ByteSize, BeforeValidator(_size)]  # such as 2GB or 512MiB
HumanInt = Annotated[int, BeforeValidator(expand_kilo)]  # 32k is 32768
LayerCounts = Annotated[
    tuple[Annotated[HumanInt, Field(ge=1)], ...], Field(min_length=1), BeforeValidator(_items)
]
SizeOrAuto = Annotated[Literal["auto"] | ByteSize, WrapValidator(_size_or_auto)]
UserPath = Annotated[Path, AfterValidator(_expand_path)]
Words = Annotated[tuple[str, ...], BeforeValidator(_items)]


def counts(flag: str, text: str, most: int) -> tuple[int, ...]:
    """Parses a flag's comma-separated numbers, each of which must be from 1 to `most`."""
    list_type = Annotated[
        tuple[Annotated[HumanInt, Field(ge=1, le=most)], ...], Field(min_length=1)
    ]
    try:
        numbers: tuple[int, ...] = TypeAdapter(list_type).validate_python(_split_at_commas(text))
    except ValidationError as error:
        raise LuceboxError(f"{flag}: {first_problem(error).message}") from None
    return numbers
