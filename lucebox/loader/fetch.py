"""Downloads the checkpoints that the settings name, once all of them have been judged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lucebox.checkpoint.locate import Location
from lucebox.checkpoint.retry import MAX_RATE_LIMIT_SECONDS, waiting_at_most
from lucebox.errors import CheckpointError
from lucebox.loader.drafter_fallback import (
    is_drafter_required,
    warn_of_dropped_drafter,
    with_next_drafter,
)
from lucebox.loader.fetch_tower import fetch_own_tower
from lucebox.loader.find import find_draft, find_model, find_scorer, find_towers, model_for
from lucebox.loader.graphs import DRAFT_TIMEOUT_SECONDS
from lucebox.loader.judge import judge_draft, judge_model, judge_scorer, judge_tower
from lucebox.loader.tower_choice import NoVision, warn_of_dropped_tower
from lucebox.settings import Settings


class Checkpoints:
    """The model, the draft model, the scorer and a named tower, wherever each of them is.

    A draft model that fails is left out with a warning, unless a flag asked for it. `settings`
    then no longer name it. With `is_urgent`, such a model is not worth a long wait for the hub.
    """

    def __init__(self, settings: Settings, *, is_urgent: bool = False) -> None:
        # The default model depends on the free memory, which may change during a download.
        self.settings = settings = settings.model_copy(update={"model": model_for(settings)})
        self._is_urgent = is_urgent
        self.model = find_model(settings)
        self._scorer = find_scorer(settings) if settings.prefill_compression != "off" else None
        self._towers = find_towers(settings, self.model) if settings.named_tower else []
        self._draft: Location | None = None
        with self._drafter_may_fail():
            self._draft = find_draft(settings)

    @property
    def are_downloaded(self) -> bool:
        locations = (self.model, self._scorer, self._draft, *self._towers)
        return not any(each.is_remote for each in locations if each)

    def judge(self, *, must_fit: bool = False) -> None:
        """`must_fit` also spares the download of a model that this machine could not hold."""
        judge_model(self.model, self.settings, must_fit=must_fit and self.model.is_remote)
        if self.settings.named_tower and (
            tower := judge_tower(self._towers, self.model, self.settings)
        ):
            self._towers = [tower]
        if self._scorer:
            judge_scorer(self._scorer, self.settings)
        if self._draft:
            with self._drafter_may_fail():
                judge_draft(self._draft, self.model, self.settings)

    def download(self) -> list[Path]:
        """They must have been judged."""
        paths = [each.fetch() for each in (self.model, self._scorer) if each]
        paths += [tower.fetch_tower() for tower in self._towers]
        if self._draft:
            with self._drafter_may_fail():
                paths.append(self._draft.fetch())
        return paths

    @contextmanager
    def _drafter_may_fail(self) -> Iterator[None]:
        if is_drafter_required(self.settings):
            yield
            return
        seconds = DRAFT_TIMEOUT_SECONDS if self._is_urgent else MAX_RATE_LIMIT_SECONDS
        try:
            with waiting_at_most(seconds):
                yield
        except CheckpointError as error:
            warn_of_dropped_drafter(self.settings, str(error))
            self.settings = with_next_drafter(self.settings)
            self._draft = None


def fetch(settings: Settings) -> list[Path]:
    """Returns the paths of the checkpoints, whether or not they would fit on this machine."""
    checkpoints = Checkpoints(settings)
    checkpoints.judge()
    paths = checkpoints.download()
    own_tower = fetch_own_tower(checkpoints.settings, is_urgent=False)
    if not own_tower and not settings.is_vision_off and not settings.named_tower:
        _warn_of_lacking_tower(checkpoints.settings)
    return list(dict.fromkeys(filter(None, [*paths, own_tower])))


def _warn_of_lacking_tower(settings: Settings) -> None:
    try:
        find_towers(settings, find_model(settings))
    except CheckpointError as error:
        warn_of_dropped_tower(NoVision(str(error), is_dropped=True))


def fetch_for_load(settings: Settings) -> Settings:
    """Returns the settings to load. What is on the disk is left for the load itself to judge."""
    checkpoints = Checkpoints(settings, is_urgent=True)
    if not checkpoints.are_downloaded:
        checkpoints.judge(must_fit=True)
        checkpoints.download()
    with waiting_at_most(DRAFT_TIMEOUT_SECONDS):
        fetch_own_tower(checkpoints.settings, is_urgent=not checkpoints.model.is_remote)
    return checkpoints.settings
