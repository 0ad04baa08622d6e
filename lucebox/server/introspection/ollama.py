"""Lists and describes the models in Ollama's forms: /api/tags, /api/ps and /api/show."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from lucebox import __version__
from lucebox.inventory.description import Ability, Description
from lucebox.server.fleet.listing import Listing, Residence

# Clients compare this with the release of Ollama that brought a feature which they need.
OLLAMA_VERSION = "0.24.0"
NEVER = datetime(2300, 1, 1, tzinfo=UTC).timestamp()  # Ollama too gives a date for "for ever".
MILLION = 10**6
BILLION = 10**9

# Clients search a model's Go template for these variables, to learn what it can do.
TEMPLATE_VARIABLES = {
    Ability.COMPLETION: ".System .Messages",
    Ability.TOOLS: ".Tools .ToolCalls",
    Ability.THINKING: ".Think .Thinking",
    Ability.INFILL: ".Suffix",
}


class Version(TypedDict):
    version: str
    lucebox: str


class Pulled(TypedDict):
    status: Literal["success"]


class Details(TypedDict):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class Identity(TypedDict):
    name: str
    model: str
    digest: str
    details: Details


class Tag(Identity):
    modified_at: str
    size: NonNegativeInt
    capabilities: list[str]


class Tags(TypedDict):
    models: list[Tag]


class RunningModel(Identity):
    size: NonNegativeInt
    size_vram: NonNegativeInt
    expires_at: str
    context_length: NonNegativeInt


class RunningModels(TypedDict):
    models: list[RunningModel]


class ShownModel(TypedDict):
    modelfile: str
    parameters: str
    template: str
    details: Details
    model_info: dict[str, str | int]
    capabilities: list[str]
    modified_at: str


def version() -> Version:
    return {"version": OLLAMA_VERSION, "lucebox": __version__}


def tags(listings: list[Listing]) -> Tags:
    return {"models": list(map(_tag, listings))}


def running_models(listings: list[Listing]) -> RunningModels:
    return {"models": [_running(each, each.residence) for each in listings if each.residence]}


def shown_model(listing: Listing) -> ShownModel:
    description = listing.description
    architecture = description.architecture
    parameter = f"num_ctx {description.context}"  # Continue reads the context only from here.
    return {
        "modelfile": f"FROM {listing.name}\nPARAMETER {parameter}\n",
        "parameters": parameter,
        "template": _template(description),
        "details": _details(description),
        "model_info": {
            "general.architecture": architecture,
            "general.basename": listing.name,
            "general.parameter_count": description.parameters,
            f"{architecture}.context_length": description.context,
            f"{architecture}.embedding_length": description.width,
        },
        "capabilities": _capabilities(description),
        "modified_at": _timestamp(description.modified),
    }


def _tag(listing: Listing) -> Tag:
    description = listing.description
    return {
        **_identity(listing),
        "modified_at": _timestamp(description.modified),
        "size": description.size,
        "capabilities": _capabilities(description),
    }


def _running(listing: Listing, residence: Residence) -> RunningModel:
    return {
        **_identity(listing),
        "size": residence.memory_bytes,
        "size_vram": residence.gpu_bytes,
        "expires_at": _timestamp(min(residence.expires_at or NEVER, NEVER)),
        "context_length": listing.description.context,
    }


def _identity(listing: Listing) -> Identity:
    return {
        "name": listing.name,
        "model": listing.name,
        "digest": listing.description.digest,
        "details": _details(listing.description),
    }


def _details(description: Description) -> Details:
    return {
        "parent_model": "",
        "format": description.format,
        "family": description.architecture,
        "families": [description.architecture],
        "parameter_size": _parameter_size(description.parameters),
        "quantization_level": description.weight_type.upper(),
    }


def _parameter_size(parameters: int) -> str:
    if parameters >= BILLION:
        return f"{parameters / BILLION:.1f}B"
    return f"{parameters / MILLION:.2f}M"


def _capabilities(description: Description) -> list[str]:
    return ["insert" if each == Ability.INFILL else each.value for each in description.abilities]


def _template(description: Description) -> str:
    """The real template is Jinja, so this is only a comment in Go's syntax."""
    abilities = [each for each in description.abilities if each in TEMPLATE_VARIABLES]
    variables = " ".join([".Prompt", *(TEMPLATE_VARIABLES[each] for each in abilities)])
    return (
        "{{/* lucebox builds the prompt as the model's own files say, from " + variables + " */}}"
    )


def _timestamp(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat()
