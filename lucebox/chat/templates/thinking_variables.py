"""Learns from trials which variables tell a chat template whether to think, and how hard."""

from typing import Any, get_args

from lucebox.chat.templates.template import ChatTemplate
from lucebox.chat.templates.template_caps import USER, Trial
from lucebox.settings import Effort

EFFORT = "reasoning_effort"
SWITCH = "thinking"  # Granite's templates have this in place of `enable_thinking`.
NO_EFFORT = "none"
LEVELS: tuple[str, ...] = tuple(effort.replace("-", "") for effort in get_args(Effort))
USUAL_LEVELS = ("low", "medium", "high")  # A template that prints any word was trained on these.
UNKNOWN_LEVEL = "PROBE_EFFORT"


class ThinkingVariables:
    def __init__(self, template: ChatTemplate) -> None:
        def render(**variables: Any) -> str:
            return Trial(template, with_tools=False, variables=variables).render(USER)

        def render_at(level: str) -> str:
            return render(enable_thinking=True, thinking=True, reasoning_effort=level)

        self._has_switch = render(thinking=True) != render(thinking=False)
        named = set(template.literals)
        if UNKNOWN_LEVEL in render_at(UNKNOWN_LEVEL):
            named.update(USUAL_LEVELS)
        prompts = {level: render_at(level) for level in (NO_EFFORT, *LEVELS, UNKNOWN_LEVEL)}
        takes_effort = len(set(prompts.values())) > 1
        accepted = [level for level in named & prompts.keys() if takes_effort and prompts[level]]
        self._levels = [level for level in LEVELS if level in accepted]
        self._has_off_level = NO_EFFORT in accepted

    def added_to(
        self, given: dict[str, Any], thinking: bool, effort: Effort | None
    ) -> dict[str, Any]:
        """A client's own level stays, but its switch yields, as there may be no room to think."""
        variables = given | {"enable_thinking": thinking}
        if self._has_switch:
            variables[SWITCH] = thinking
        if level := self._level(thinking, effort):
            variables.setdefault(EFFORT, level)
        return variables

    def _level(self, thinking: bool, effort: Effort | None) -> str | None:
        if not self._levels:
            return None
        if not thinking:
            return NO_EFFORT if self._has_off_level else self._levels[0]
        if effort:
            return self._nearest(effort)
        # The template keeps its own default, unless that may be not to think at all.
        return self._nearest("high") if self._has_off_level else None

    def _nearest(self, effort: Effort) -> str:
        """Of two levels that are equally near, this returns the higher."""
        wanted = get_args(Effort).index(effort)
        return min(reversed(self._levels), key=lambda level: abs(LEVELS.index(level) - wanted))
