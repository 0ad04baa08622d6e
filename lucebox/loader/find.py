"""Finds the checkpoints that the settings name, on the disk or on the hub. It downloads nothing."""

from pathlib import Path

from lucebox import machine
from lucebox.checkpoint import DISK, architecture_of, peek_architecture
from lucebox.checkpoint.gguf_file import read_gguf
from lucebox.checkpoint.locate import Location, locate
from lucebox.checkpoint.locate_tower import Origin, lacking_files, locate_tower, towers_of
from lucebox.checkpoint.stored import DRAFT_FOLDER, SCORER_FOLDER
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.loader.drafter_fallback import is_drafter_disabled
from lucebox.loader.tower_notes import TowerNote
from lucebox.models.vision import TOWERS
from lucebox.settings import Settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_MODEL_BYTES = 4_000_000_000  # 4-bit weights and a useful context, with room to spare


def default_model(memory: int) -> str:
    return DEFAULT_MODEL if memory >= DEFAULT_MODEL_BYTES else SMALL_MODEL


def model_for(settings: Settings) -> str:
    return settings.model or default_model(machine.available_memory())


def find_model(settings: Settings) -> Location:
    return locate(model_for(settings), settings.models)


def find_draft(settings: Settings) -> Location | None:
    """Returns None if the settings name no draft model."""
    if is_drafter_disabled(settings) or not settings.draft:
        return None
    folder = settings.models / DRAFT_FOLDER
    return locate(settings.draft, folder, for_draft=True, others=settings.models)


def find_origin(settings: Settings, model: Location) -> Origin | None:
    return Origin.of(model_for(settings), model, settings.models)


def find_towers(settings: Settings, model: Location) -> list[Location]:
    """Returns where the tower may lie, best first. A model on the disk has its own there too."""
    if settings.named_tower:
        return locate_tower(settings.named_tower, model, settings.models)
    try:
        return _own_towers(settings, model)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from None


def _own_towers(settings: Settings, model: Location) -> list[Location]:
    origin = find_origin(settings, model)
    note = TowerNote(origin, settings.cache_dir) if origin else None
    towers = towers_of(model, origin)
    lacking = lacking_files(model, origin)
    if note and note.file and note.problem and not towers:
        lacking = [note.file]
    if not lacking:
        return towers + _within_gguf(model)
    problem = f"its file {lacking[0]} is not on the disk"
    if not may_have_tower(model.path):
        problem = "those of this model's family are not supported"
    elif note and note.problem:
        problem += f" ({note.problem}); `lucebox download-models` tries again"
    raise CheckpointError(problem)


def _within_gguf(model: Location) -> list[Location]:
    """A file that was copied out of Ollama's store holds its tower, which has the model's type."""
    if model.path.suffix != ".gguf":
        return []
    architecture = peek_architecture(model.path, model.storage)
    return [model] if any(architecture in tower.projector_types for tower in TOWERS) else []


def may_have_tower(model: Path) -> bool:
    """Tells whether a model on the disk is of a kind that a supported tower serves."""
    architecture = architecture_of({"model_type": peek_architecture(model, DISK)})
    if model.is_dir():
        return any(architecture in tower.model_types for tower in TOWERS)
    row_tokens = [tower.row_token for tower in TOWERS if architecture in tower.text_architectures]
    if not row_tokens:
        return False
    tokens = read_gguf(model, DISK).metadata.get("tokenizer.ggml.tokens")
    return isinstance(tokens, list) and any(token in tokens for token in row_tokens)


def find_scorer(settings: Settings) -> Location:
    if not settings.prefill_drafter:
        raise LuceboxError(
            "--prefill-compression needs a --prefill-drafter: a small model to score prompts with"
        )
    return locate(settings.prefill_drafter, settings.models / SCORER_FOLDER, others=settings.models)
