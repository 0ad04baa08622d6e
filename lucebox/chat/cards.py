"""Model cards: JSON sidecars with a model's budgets and sampling defaults."""

import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from lucebox.console import warn
from lucebox.errors import LuceboxError
from lucebox.files import bundled
from lucebox.settings import Effort

BUNDLED = "share/model_cards"
REQUIRED = ("name", "source", "verified_at", "max_tokens")

Text = Annotated[str, Field(min_length=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class CardSampling(_Strict):
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0, le=1 << 30)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)


class ModelCard(_Strict):
    """A lucebox model card."""

    # The required fields are optional here, so that the rest of a faulty card still applies.
    model_config = ConfigDict(json_schema_extra={"required": list(REQUIRED)})

    name: Text | None = None
    source: Text | None = None
    verified_at: date | None = None
    max_tokens: PositiveInt | None = None
    complex_problem_max_tokens: PositiveInt | None = None
    hard_limit_reply_budget: int | None = Field(None, ge=256)
    soft_limit_reply_budget: NonNegativeInt = 0
    soft_limit_close_rank: int = Field(8, ge=1, le=1 << 30)
    thinking_marker: Text | None = None
    thinking_terminator_hint: Text | None = None
    thinking_preamble: str | None = None
    thinking_preamble_format: Literal["comment", "directive", "none"] = "directive"
    sampling: CardSampling = CardSampling()
    reasoning_effort_tiers: dict[Effort, NonNegativeInt] = {}
    download_urls: dict[str, str] = {}
    notes: str | None = None


@dataclass(frozen=True)
class Sidecar:
    origin: str
    document: dict[str, Any]  # as written
    card: ModelCard  # its valid fields


def stem_of(name: str) -> str:
    return re.sub(r"[^a-z0-9.-]", "", re.sub(r"[ \t_]", "-", name.lower()))


def find_card(model_name: str, folder: Path | None) -> Sidecar | None:
    """The card whose stem is the longest part of the model's name; on a tie, the user's own."""
    if folder and not folder.is_dir():
        raise LuceboxError(f"the model cards folder {folder} does not exist")
    places = [(folder, str(folder))] if folder else []
    candidates = [
        (path, f"{label}/{path.name}")
        for place, label in (*places, (bundled(BUNDLED), BUNDLED))
        for path in sorted(place.glob("[!_.]*.json"))
        if stem_of(path.stem) and stem_of(path.stem) in stem_of(model_name)
    ]
    candidates.sort(key=lambda candidate: -len(stem_of(candidate[0].stem)))
    return next(filter(None, (read_card(*candidate) for candidate in candidates)), None)


def read_card(path: Path, origin: str) -> Sidecar | None:
    """A bad card never stops the server: what is wrong is reported and left out."""
    try:
        text = path.read_text("utf-8-sig")
        document, valid = orjson.loads(text), orjson.loads(text)
        if not isinstance(document, dict):
            raise ValueError("it must hold a JSON object")
    except (OSError, ValueError) as error:
        warn(f"the model card {path} is skipped: {error}")
        return None
    if missing := [key for key in REQUIRED if document.get(key) is None]:
        warn(f"the model card {path} lacks {', '.join(missing)}")
    while True:
        try:
            return Sidecar(origin, document, ModelCard.model_validate_json(orjson.dumps(valid)))
        except ValidationError as error:
            problem = error.errors()[0]
            *parents, key = (str(part) for part in problem["loc"][:2])
            warn(f"the model card {path}: {'.'.join([*parents, key])} is ignored: {problem['msg']}")
            del (valid[parents[0]] if parents else valid)[key]
