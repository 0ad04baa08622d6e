"""Reads what the names of `mmproj` files say: the model that each is for, and its precision."""

from collections.abc import Iterable
from pathlib import PurePath

from lucebox.checkpoint.file_names import QUANT_TAG, SPLIT_NAME, gguf_candidates, has_tag, words_of

# Floats are quantised to Q8_0 at load anyway, so a file that is so already spares time and disk.
PRECISIONS = ("Q8_0", "F16", "BF16", "F32")
# These words tell what a file or a folder is, and not which model it belongs to.
ROLE_WORDS = frozenset({"mmproj", "model", "vision", "gguf", "fp16", "fp32", "moe", "i1"})


def is_projector(name: str) -> bool:
    is_macos_leftover = PurePath(name).name.startswith("._")
    return name.endswith(".gguf") and "mmproj" in name.lower() and not is_macos_leftover


def projectors_among(names: Iterable[str], tag: str | None = None) -> list[str]:
    """Returns the projectors that have the tag, if one is given, with the best precision first."""
    found = [name for name in names if is_projector(name) and (not tag or has_tag(name, tag))]
    return sorted(found, key=lambda name: (_precision_rank(name), len(name), name))


def projectors_for(model: str, names: list[str]) -> list[str]:
    """Returns those of a folder's projectors that may be the model's, with the likeliest first."""
    home = home_of(PurePath(model).parent)
    homes = [home, *home.parents]
    models = gguf_candidates(names)
    near = [name for name in projectors_among(names) if home_of(PurePath(name).parent) in homes]
    return sorted(
        (name for name in near if not _is_for_another(name, model, models)),
        key=lambda name: (homes.index(home_of(PurePath(name).parent)), -_likeness(name, model)),
    )


def is_named_for(projector: PurePath, model: PurePath) -> bool:
    """A plain name such as mmproj-F16.gguf suits any model."""
    theirs = _model_words(projector.name)
    return not theirs or theirs[0] in _model_words(model.name) + _model_words(model.parent.name)


def home_of(folder: PurePath) -> PurePath:
    """Steps out of a folder such as Q8_0 or mmproj, which holds only some of a model's files."""
    return folder if _model_words(folder.name) else folder.parent


def _is_for_another(projector: str, model: str, models: list[str]) -> bool:
    """A fine-tune often keeps its base's projector, so an unlike name alone does not tell."""
    theirs = _model_words(projector)
    ours = _model_words(model)
    # Qwen3.5-27B's has the shapes of Qwen3.6-27B's, so only its name shows that it is wrong.
    is_sibling = theirs[:1] == ours[:1] and set(theirs) - set(ours) and set(ours) - set(theirs)
    likeness = _likeness(projector, model)
    return bool(is_sibling) or any(_likeness(projector, other) > likeness for other in models)


def _likeness(projector: str, model: str) -> int:
    theirs = set(_model_words(projector))
    ours = set(_model_words(model))
    return len(theirs & ours) - len(theirs - ours)


def _model_words(name: str) -> list[str]:
    stem = SPLIT_NAME.sub(r"\1", PurePath(name).name)
    return [word for word in words_of(QUANT_TAG.sub("", stem)) if word not in ROLE_WORDS]


def _precision_rank(name: str) -> int:
    ranks = (rank for rank, tag in enumerate(PRECISIONS) if has_tag(name, tag))
    return next(ranks, len(PRECISIONS))
