"""Looks up stored models by name, and gives each the shortest name that means only it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from difflib import get_close_matches

from lucebox.checkpoint.file_names import choose_gguf
from lucebox.checkpoint.location import is_repository_id
from lucebox.checkpoint.model_name import gguf_stem
from lucebox.checkpoint.ollama import bare_name
from lucebox.checkpoint.stored import Place, StoredModel
from lucebox.errors import CheckpointError

LATEST = ":latest"
HUB_ADDRESS = re.compile(r"(?:https?://)?(?:hf|huggingface)\.co/([^/]+/.+?)/?", re.IGNORECASE)
FILE_PAGE = re.compile(r"/(?:blob|resolve)/main/([^?]+).*|/tree/main$")
MAX_SUGGESTIONS = 3
CLOSE_START = 0.8  # A mistyped start of a name must be at least this similar.


class AmbiguousNameError(CheckpointError):
    """A name fits several models."""


def without_hub_address(name: str) -> str:
    """Turns hf.co/owner/name:QUANT, or the address of a model's page or file, into its id."""
    match = HUB_ADDRESS.fullmatch(name)
    if not match:
        return name
    path = FILE_PAGE.sub(lambda page: f"/{page[1]}" if page[1] else "", match[1])
    return path.removesuffix(LATEST)


def loosely(name: str) -> str:
    """Returns what is left of a name without its case, the hub's address and `:latest`."""
    return without_hub_address(name).casefold().removesuffix(LATEST)


class Names:
    """It never touches the disk, so a name is never taken for a path."""

    def __init__(self, models: Sequence[StoredModel]) -> None:
        self.models = models
        pulled = [model for model in models if model.place is Place.OLLAMA]
        # What `locate` finds without a search comes first, so a name means the same everywhere.
        self._indexes = [
            _Index(models, lambda model: [model.address], str),
            _Index(pulled, lambda model: [model.address], bare_name),
            _Index(models, _names_of, str),
            _Index(models, lambda model: [model.address], loosely),
            _Index(models, _names_of, loosely),
        ]

    def matches(self, name: str) -> list[StoredModel]:
        return next(filter(None, (index.get(name) for index in self._indexes)), [])

    def choose(self, name: str, for_draft: bool = False) -> StoredModel | None:
        """Of several, it takes the nearest place's, and of one repository's the usual quant."""
        matches = self.matches(name)
        nearest = [model for model in matches if model.place is matches[0].place]
        if len(nearest) <= 1:
            return next(iter(nearest), None)
        if len({model.repository or model.path.parent for model in nearest}) == 1:
            files = {model.path.name: model for model in nearest}
            with suppress(CheckpointError):
                if folders := [model for model in nearest if model.address == model.repository]:
                    return folders[0]
                return files[choose_gguf(list(files), None, name, for_draft=for_draft)]
        options = ", ".join(map(self.id_of, matches))
        raise AmbiguousNameError(f"{name} fits several models, so name one of {options}")

    def id_of(self, model: StoredModel, taken: Iterable[str] = ()) -> str:
        """Returns the banner's name if that is exact. `taken` are the names of other things."""
        reserved = set(map(str.casefold, taken))
        # A file's name tells more than its folder's, and stays exact when another quant comes.
        stems = [name for name in model.aliases if name == gguf_stem(model.path.name)]
        for name in [model.banner, *stems, *sorted(_names_of(model), key=len)]:
            is_free = name.casefold() not in reserved and not _is_foreign_id(name, model)
            if is_free and self.matches(name) == [model] and not _is_vague(name, model):
                return name
        is_taken = model.address.casefold() in reserved
        return qualified(model) if is_taken else model.address

    def suggestion(self, name: str, id_of: Callable[[StoredModel], str] | None = None) -> str:
        """Returns the end of a sentence that offers the models with similar names, if any."""
        by_name: dict[str, StoredModel] = {}
        for model in self.models:
            for each in _names_of(model):
                by_name.setdefault(loosely(each), model)
        wanted = loosely(name)
        close = [each for each in by_name if wanted in each]
        close += get_close_matches(wanted, by_name)
        starts = get_close_matches(
            wanted, {each[: len(wanted)] for each in by_name}, cutoff=CLOSE_START
        )
        close += [each for each in by_name if each.startswith(tuple(starts))]
        id_of = id_of or self.id_of
        ids = list(dict.fromkeys(id_of(by_name[each]) for each in close))
        return f"; did you mean {' or '.join(ids[:MAX_SUGGESTIONS])}?" if ids else ""


class _Index:
    def __init__(
        self,
        models: Iterable[StoredModel],
        names_of: Callable[[StoredModel], list[str]],
        fold: Callable[[str], str],
    ) -> None:
        self._fold = fold
        self._models: dict[str, list[StoredModel]] = defaultdict(list)
        for model in models:
            for name in set(map(fold, names_of(model))):
                self._models[name].append(model)

    def get(self, name: str) -> list[StoredModel]:
        return self._models.get(self._fold(name), [])


def _names_of(model: StoredModel) -> list[str]:
    return [model.banner, *model.aliases, model.address, qualified(model)]


def qualified(model: StoredModel) -> str:
    """Returns the name that nothing else can take, not even a default model from elsewhere."""
    return f"{model.address}@{model.place}"


def _is_foreign_id(name: str, model: StoredModel) -> bool:
    """`locate` would take a header's `general.name` such as Meta/Llama to the hub."""
    source = name.partition(":")[0]
    return is_repository_id(source) and not model.address.startswith(source)


def _is_vague(name: str, model: StoredModel) -> bool:
    """A shared name with a quant added does not say which of two fine-tunes it is."""
    return name.startswith(f"{model.banner}:") and not model.repository
