"""Turns a conversation's routes into spans and budgets, and chooses the route that fits."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from lucebox.chat.compression.budget import TokenBudget, TokenCounter, choose_budget
from lucebox.chat.compression.routing import Route, Scope, configured_ratio
from lucebox.chat.compression.spans import (
    Contents,
    SpanGroup,
    old_message_groups,
    whole_prompt_group,
    without_spans,
)
from lucebox.chat.conversation import Conversation
from lucebox.errors import ContextOverflowError
from lucebox.settings import Settings

REPLY_CONTEXT_DIVISOR = 8  # Compression frees at most an eighth of the context for the reply.


class GroupPlan(NamedTuple):
    """Says how far one group of spans is to be shortened."""

    group: SpanGroup
    budget: TokenBudget
    max_tokens: int
    count_tokens: Callable[[Contents], int]  # This measures a result against `max_tokens`.
    cascade: bool
    is_optional: bool  # The group stays whole if its scoring fails.


class _RoutePlan(NamedTuple):
    budget: TokenBudget  # This covers the whole prompt.
    groups: list[GroupPlan]


class Planner:
    """A planner serves one request. It tokenises text, but scores none."""

    def __init__(
        self,
        conversation: Conversation,
        prompt_tokens: int,
        counter: TokenCounter,
        context: int,
        settings: Settings,
    ) -> None:
        self._conversation = conversation
        self._prompt_tokens = prompt_tokens
        self._counter = counter
        self._context = context
        self._settings = settings
        max_tokens = conversation.decoding.max_tokens or context
        self._reply_tokens = min(max_tokens, context // REPLY_CONTEXT_DIVISOR)
        self._uncompressed = _RoutePlan(TokenBudget(fixed=prompt_tokens), [])

    def plan(self, routes: list[Route]) -> list[GroupPlan]:
        """Returns what the first route that fits would shorten. It raises if no route fits."""
        if routes[0].scope is Scope.NOTHING and self._prompt_tokens < self._context:
            return []  # Most requests end here, before their spans are counted.
        plans = [self._plan_route(route) for route in routes]
        chosen = choose_budget([plan.budget for plan in plans], self._context, self._reply_tokens)
        if chosen is None:
            raise ContextOverflowError(self._prompt_tokens, self._context)
        return plans[chosen].groups

    def _plan_route(self, route: Route) -> _RoutePlan:
        match route.scope:
            case Scope.NOTHING:
                return self._uncompressed
            case Scope.WHOLE_PROMPT:
                return self._plan_whole_prompt(route)
            case Scope.OLD_MESSAGES:
                return self._plan_old_messages(route)

    def _plan_whole_prompt(self, route: Route) -> _RoutePlan:
        if not self._whole_prompt_group.spans:
            return self._uncompressed
        fixed = self._tokens_outside_spans
        budget = TokenBudget(fixed, self._prompt_tokens - fixed, route.keep_ratio)
        plan = GroupPlan(
            group=self._whole_prompt_group,
            budget=budget,
            max_tokens=budget.limit(self._context - self._reply_tokens),
            count_tokens=partial(self._counter.prompt_with, self._conversation),
            cascade=route.cascade,
            is_optional=False,
        )
        return _RoutePlan(budget, [plan])

    def _plan_old_messages(self, route: Route) -> _RoutePlan:
        groups = old_message_groups(
            self._conversation.messages,
            self._counter.text,
            self._settings.prefill_hot_messages,
            self._settings.prefill_history_threshold,
        )
        if not groups:
            return self._uncompressed
        plans = [self._plan_old_message(group, route) for group in groups]
        fixed = self._counter.prompt(without_spans(self._conversation, groups))
        # A message is shortened without regard to the others, so each may reach its limit.
        most_kept = sum(plan.max_tokens for plan in plans)
        return _RoutePlan(TokenBudget(fixed, most_kept), plans)

    def _plan_old_message(self, group: SpanGroup, route: Route) -> GroupPlan:
        (span,) = group.spans
        fixed = self._counter.text(span.shortest_content)
        compressible = self._counter.text(span.text)
        keep_ratio = configured_ratio(fixed + compressible, self._settings)
        budget = TokenBudget(fixed, compressible, keep_ratio)
        return GroupPlan(
            group=group,
            budget=budget,
            max_tokens=budget.limit(self._context),
            count_tokens=self._counter.contents,
            cascade=route.cascade,
            is_optional=True,
        )

    @cached_property
    def _whole_prompt_group(self) -> SpanGroup:
        return whole_prompt_group(self._conversation.messages, self._counter.text)

    @cached_property
    def _tokens_outside_spans(self) -> int:
        shortest = without_spans(self._conversation, [self._whole_prompt_group])
        return min(self._prompt_tokens, self._counter.prompt(shortest))
