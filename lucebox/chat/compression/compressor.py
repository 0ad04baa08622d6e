"""Plans a conversation's compression when it arrives, and learns from the reply to it."""

import logging
from array import array
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial

from lucebox.chat.compression.budget import TokenCounter
from lucebox.chat.compression.planner import GroupPlan, Planner
from lucebox.chat.compression.pruner import Pruner
from lucebox.chat.compression.routing import PromptFacts, candidate_routes
from lucebox.chat.compression.sessions import SessionStore, TurnOutcome
from lucebox.chat.compression.spans import Contents, with_contents, without_spans
from lucebox.chat.conversation import Conversation
from lucebox.chat.encoder import PromptEncoder
from lucebox.chat.events import Finish
from lucebox.chat.loops import ends_in_loop
from lucebox.errors import RequestError
from lucebox.runtime.engine_thread import EngineThread
from lucebox.runtime.scorer import IsCancelled, Scorer
from lucebox.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompressionPlan:
    """Holds a conversation, and what is to be shortened in it."""

    conversation: Conversation
    groups: list[GroupPlan]
    pruner: Pruner

    @property
    def shortest_conversation(self) -> Conversation:
        """This keeps nothing of the spans, so it can be validated before any scoring."""
        return without_spans(self.conversation, [plan.group for plan in self.groups])

    def run(self, is_cancelled: IsCancelled) -> Conversation:
        """Returns the compressed conversation. It waits while the engine's thread scores."""
        contents: Contents = {}
        for plan in self.groups:
            try:
                contents |= self.pruner.prune(plan, is_cancelled)
            except (CancelledError, RequestError):
                raise
            except Exception:
                if not plan.is_optional:
                    raise
                log.exception("an old message could not be compressed, so it stays whole")
        return with_contents(self.conversation, contents)


class Compressor:
    """Several threads may call a compressor at once."""

    def __init__(
        self,
        scorer: Scorer,
        engine: EngineThread,
        context: int,
        encoder: PromptEncoder,
        count_prompt: Callable[[Conversation], int],
        settings: Settings,
    ) -> None:
        self._engine = engine
        self._context = context
        self._settings = settings
        self._counter = TokenCounter(encoder, count_prompt)
        self._pruner = Pruner(scorer, engine.tasks, settings)
        self._sessions = SessionStore()

    def plan(self, conversation: Conversation, prompt: "array[int]") -> CompressionPlan | None:
        """Returns None if the conversation stays whole.

        A prompt that cannot fit is refused now, while an HTTP status can still be sent.
        """
        routes = candidate_routes(self._begin_turn(conversation, prompt), self._settings)
        planner = Planner(conversation, len(prompt), self._counter, self._context, self._settings)
        groups = planner.plan(routes)
        return CompressionPlan(conversation, groups, self._pruner) if groups else None

    def learn(self, conversation: Conversation, finish: Finish) -> None:
        """Tells the conversation's session how the reply to its compressed prompt ended."""
        session_id = conversation.decoding.session_id
        if not session_id:
            return
        outcome = TurnOutcome(
            drafted_tokens=finish.stats.drafted_tokens,
            accepted_tokens=finish.stats.accepted_tokens,
            has_failed=_is_agentic(conversation) and self._is_degenerate(finish),
        )
        self._sessions.end_turn(session_id, outcome)

    def _begin_turn(self, conversation: Conversation, prompt: "array[int]") -> PromptFacts:
        decoding = conversation.decoding
        facts = PromptFacts(
            tokens=len(prompt),
            is_agentic=_is_agentic(conversation),
            is_continuation=_is_continuation(conversation),
            requested_ratio=decoding.keep_ratio,
            count_cached_tokens=partial(self._engine.cached_tokens, prompt),
        )
        if not decoding.session_id:
            return facts
        session = self._sessions.begin_turn(decoding.session_id)
        return facts._replace(
            session_ratio=session.keep_ratio, follows_failed_turn=session.skips_next_turn
        )

    def _is_degenerate(self, finish: Finish) -> bool:
        """Returns whether a reply is nearly empty, or ends in a loop."""
        tokens = list(finish.token_ids)
        if finish.reason == "stop" and len(tokens) < self._settings.prefill_guard_tokens:
            return True
        return ends_in_loop(tokens) or ends_in_loop(tokens[:-1])  # A stop token may follow a loop.


def _is_agentic(conversation: Conversation) -> bool:
    if conversation.tools:
        return True
    return any(message.calls or message.role == "tool" for message in conversation.messages)


def _is_continuation(conversation: Conversation) -> bool:
    """A last assistant message does not count, since it is the start of this turn's reply."""
    *earlier, last = conversation.messages
    if last.role == "tool":
        return True
    return any(message.role in ("assistant", "tool") for message in earlier)
