"""A model card is a JSON file with a model's token budgets and sampling defaults."""

import re
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import orjson
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
)
from pydantic_core import from_json

from lucebox.checkpoint import Checkpoint
from lucebox.console import warn
from lucebox.errors import LuceboxError
from lucebox.files import bundled
from lucebox.settings import Effort
from lucebox.settings.values import expand_kilo

BUNDLED = "share/model_cards"
CARD_FILES = "[!_.]*.json"
REQUIRED_FIELDS = ("name", "source", "verified_at")
LARGEST_EXACT_FLOAT = 2**53
NAME_WORD = re.compile(r"[a-z]+|\d+(?:\.\d+)*")
# Users may rely on these cards matching and ranking as their own do. Every other bundled card
# yields to a user's, so that an upgrade never takes a model away from that.
ORIGINAL_CARDS = (
    *("gemma-4-26b-a4b-it", "gemma-4-31b-it", "laguna-xs.2"),
    *("qwen3.6-27b", "smollm2", "smollm3-3b"),
)
BASE_MODEL = "base"  # The bundled cards are all of models that were tuned to chat.


def _read_number(value: object) -> object:
    """Takes "4096", "4k" and 4096.0 for 4096. Anything else is left for its field to refuse."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(str(expand_kilo(value)))
    if isinstance(value, float) and value.is_integer() and abs(value) <= LARGEST_EXACT_FLOAT:
        return int(value)
    return value


TokenCount = Annotated[NonNegativeInt, BeforeValidator(_read_number)]
NonEmptyString = Annotated[str, Field(min_length=1)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class CardSampling(_StrictModel):
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0, le=1 << 30)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)

    _read_numbers = field_validator("*", mode="before")(_read_number)


class ModelCard(_StrictModel):
    """A lucebox model card."""

    # The required fields are optional here, so that the rest of a faulty card still applies.
    model_config = ConfigDict(json_schema_extra={"required": list(REQUIRED_FIELDS)})

    name: NonEmptyString | None = None
    source: NonEmptyString | None = None
    verified_at: date | None = None
    aliases: list[NonEmptyString] = []
    excludes: list[NonEmptyString] = []
    max_tokens: PositiveInt | None = None
    complex_problem_max_tokens: PositiveInt | None = None
    hard_limit_reply_budget: int | None = Field(None, ge=256)
    soft_limit_reply_budget: NonNegativeInt = 0
    soft_limit_close_rank: int = Field(8, ge=1, le=1 << 30)
    thinking_marker: NonEmptyString | None = None
    thinking_terminator_hint: NonEmptyString | None = None
    thinking_preamble: str | None = None
    thinking_preamble_format: Literal["comment", "directive", "none"] = "directive"
    sampling: CardSampling = CardSampling()
    reasoning_effort_tiers: dict[Effort, TokenCount] = {}
    download_urls: dict[str, str] = {}
    notes: str | None = None

    _read_numbers = field_validator(
        "max_tokens",
        "complex_problem_max_tokens",
        "hard_limit_reply_budget",
        "soft_limit_reply_budget",
        "soft_limit_close_rank",
        mode="before",
    )(_read_number)


@dataclass(frozen=True)
class Sidecar:
    """A sidecar is a model card's file, as it was written and as far as it is valid."""

    origin: str  # This is the path that is shown to users.
    document: dict[str, Any]
    card: ModelCard

    @property
    def is_users_own(self) -> bool:
        return not self.origin.startswith(BUNDLED)


class _CardNames(BaseModel):
    aliases: list[str] = []
    excludes: list[str] = []


class _Fit(NamedTuple):
    path: Path
    origin: str
    length: int  # This much of the model's name is one of the card's names.
    yields_to_users: bool


def normalize_name(name: str) -> str:
    dashed = re.sub(r"[ \t_]", "-", name.lower())
    return re.sub(r"[^a-z0-9.-]", "", dashed)


def card_for(checkpoint: Checkpoint, user_folder: Path | None) -> Sidecar | None:
    """The name in a GGUF file's header may be junk, so the file's own name is tried next."""
    sidecar = find_card(checkpoint.name, user_folder)
    if sidecar or checkpoint.format != "gguf":
        return sidecar
    return find_card(checkpoint.path.name, user_folder)


def find_card(model_name: str, user_folder: Path | None) -> Sidecar | None:
    """Returns the card whose file name or alias is the longest part of the model's name."""
    if user_folder and not user_folder.is_dir():
        raise LuceboxError(f"the model cards folder {user_folder} does not exist")
    own = _fitting_cards(user_folder, model_name, is_own=True) if user_folder else []
    cards = own + _fitting_cards(bundled(BUNDLED), model_name, is_own=False)
    cards.sort(key=lambda card: (bool(own) and card.yields_to_users, -card.length))
    return next(filter(None, (read_card(card.path, card.origin) for card in cards)), None)


def read_card(path: Path, origin: str) -> Sidecar | None:
    """Reads a card. A bad one never stops the server: what is wrong is reported and left out."""
    try:
        text = path.read_text("utf-8-sig")
        document = orjson.loads(text)
        from_json(text)  # Validation takes less nesting than orjson does.
        if not isinstance(document, dict):
            raise ValueError("it must hold a JSON object")
    except (OSError, ValueError) as error:
        warn(f"the model card {path} is skipped: {error}")
        return None
    if missing := [key for key in REQUIRED_FIELDS if document.get(key) is None]:
        warn(f"the model card {path} lacks {', '.join(missing)}")
    return Sidecar(origin, document, _valid_part(document, path))


def _fitting_cards(folder: Path, model_name: str, *, is_own: bool) -> list[_Fit]:
    fits = []
    for path in sorted(folder.glob(CARD_FILES)):
        yields = not is_own and path.stem not in ORIGINAL_CARDS
        if yields and _has_words(model_name, BASE_MODEL):
            continue
        if length := _match_length(path, model_name, _has_words if yields else _has_letters):
            origin = f"{folder if is_own else BUNDLED}/{path.name}"
            fits.append(_Fit(path, origin, length, yields))
    return fits


def _match_length(path: Path, model_name: str, has_part: Callable[[str, str], bool]) -> int:
    """Returns the length of the card's longest name that the model's name has, or 0."""
    try:
        names = _CardNames.model_validate_json(path.read_text("utf-8-sig"))
    except (OSError, ValueError):  # A card's faults are reported only if it is chosen.
        names = _CardNames()
    if any(_has_words(model_name, excluded) for excluded in names.excludes):
        return 0
    found = [name for name in (path.stem, *names.aliases) if has_part(model_name, name)]
    return max((len(normalize_name(name)) for name in found), default=0)


def _has_words(model_name: str, part: str) -> bool:
    """Compares whole words and numbers, so "LFM2" is in "lfm-2:1.2b" and not in "LFM2.5"."""
    if ":" in part:  # In Ollama "gemma4:e2b" can chat, though Gemma-4-E2B is a base model.
        return part.lower() in model_name.lower()
    words, part_words = (" ".join(NAME_WORD.findall(name.lower())) for name in (model_name, part))
    return f" {part_words} " in f" {words} "


def _has_letters(model_name: str, part: str) -> bool:
    """Takes any stretch of the name, even part of a word."""
    return normalize_name(part) in normalize_name(model_name) or _has_words(model_name, part)


def _valid_part(document: dict[str, Any], path: Path) -> ModelCard:
    """Drops invalid fields one by one, each with a warning, until the rest is a valid card."""
    fields: dict[Any, Any] = {key: copy(value) for key, value in document.items()}
    while True:
        try:
            return ModelCard.model_validate_json(orjson.dumps(fields))
        except ValidationError as error:
            problem = error.errors()[0]
            keys = problem["loc"][:2]  # A card has at most two levels.
            field = ".".join(map(str, keys))
            warn(f"the model card {path}: {field} is ignored: {problem['msg']}")
            parent = fields[keys[0]] if len(keys) == 2 else fields
            del parent[keys[-1]]
