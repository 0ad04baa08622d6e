"""Measures a conversation's prompt against the context, and budgets the room that it leaves."""

import logging
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from lucebox.chat.attachments import without_marks
from lucebox.chat.conversation import Conversation
from lucebox.chat.envelope import Budget, Envelope
from lucebox.chat.grammar.grammars import callable_tools, needs_grammar
from lucebox.chat.prompt import Prompt, PromptBuilder
from lucebox.chat.thinking_policy import ThinkingPolicy
from lucebox.checkpoint import Tokenizer
from lucebox.checkpoint.tokenizer import NO_LIMIT, take_tokens
from lucebox.errors import ContextOverflowError, RequestError

REPLY_SHARE = 8  # old reasoning may not push a prompt into the last eighth of the context
# Claude Code drops as many tokens as a refusal says are too many, so a near miss is counted whole.
CONTEXTS_COUNTED = 2
LEAST_TOKENS_COUNTED = 16384
# Each escape makes the text 30 characters longer.
FEW_ESCAPES = 50_000
MAX_ESCAPES = 500_000

log = logging.getLogger(__name__)


class BudgetedPrompt(NamedTuple):
    prompt: Prompt
    budget: Budget
    is_thinking_on: bool


class PromptBudgeter:
    """Several threads may call it at once."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: int,
        prompt_builder: PromptBuilder,
        envelope: Envelope,
        thinking: ThinkingPolicy,
    ) -> None:
        self.most_counted = max(CONTEXTS_COUNTED * context, LEAST_TOKENS_COUNTED)
        self._tokenizer = tokenizer
        self._context = context
        self._prompt_builder = prompt_builder
        self._envelope = envelope
        self._thinking = thinking

    def tokens(self, conversation: Conversation, limit: int = NO_LIMIT) -> "array[int]":
        """For a prompt of more than `limit` tokens, the result is only sure to be longer too."""
        has_grammar = needs_grammar(conversation, callable_tools(conversation))
        if tokens := self._check_before_escaping(conversation, limit):
            return tokens
        return self._budgeted_prompt(conversation, has_grammar, limit).prompt.tokens

    def count_tokens(self, conversation: Conversation) -> int:
        return len(self.tokens(conversation))

    def for_request(self, conversation: Conversation, has_grammar: bool) -> BudgetedPrompt:
        """A prompt that is far too long is either refused or cut, at `most_counted` tokens."""
        if tokens := self._check_before_escaping(conversation, self.most_counted):
            raise self.overflow_error(tokens)
        return self._budgeted_prompt(conversation, has_grammar, self.most_counted)

    def overflow_error(self, tokens: Sequence[int]) -> ContextOverflowError:
        is_whole_count = len(tokens) <= self.most_counted
        return ContextOverflowError(len(tokens), self._context, is_whole_count=is_whole_count)

    def _check_before_escaping(self, conversation: Conversation, limit: int) -> "array[int] | None":
        """Returns tokens of the messages if they pass `limit`, and escaping them would be dear."""
        escapes = self._prompt_builder.encoder.count_escapes(conversation.texts())
        if escapes > FEW_ESCAPES and limit < NO_LIMIT:
            contents = (without_marks(message.content).strip() for message in conversation.messages)
            encode = partial(self._tokenizer.encode_lazily, plain=True)
            tokens = take_tokens(chain.from_iterable(map(encode, contents)), limit)
            if len(tokens) > limit:
                return tokens
        if escapes > MAX_ESCAPES:
            message = f"the prompt has over {MAX_ESCAPES} characters that may begin a control token"
            raise RequestError(message, status=413)
        return None

    def _budgeted_prompt(
        self, conversation: Conversation, has_grammar: bool, limit: int
    ) -> BudgetedPrompt:
        """Renders the prompt with thinking on if that is wanted and leaves room to think."""
        if not conversation.messages:
            raise RequestError("the conversation has no messages", "messages")
        if conversation.has_reply_format or conversation.tool_choice.mode == "required":
            conversation = replace(conversation, continues=False)  # its grammar starts afresh
        requested = self._thinking.resolve(conversation)
        longest = self._context - self._context // REPLY_SHARE
        build = partial(self._prompt_builder.build, conversation, room=longest, limit=limit)
        # A request for no tokens warms the cache, so it needs the prompt of one that has room.
        max_tokens = conversation.decoding.max_tokens or None

        def budget_after(prompt: Prompt) -> Budget:
            room = max(0, self._context - len(prompt.tokens))
            total = self._envelope.total(max_tokens, room)
            return self._envelope.budget(requested, total)

        if requested.enabled:
            prompt = build(thinking=True, effort=requested.effort)
            budget = budget_after(prompt)
            if len(prompt.tokens) > limit:
                return BudgetedPrompt(prompt, budget, is_thinking_on=False)
            preamble = self._thinking.preamble(budget)
            # A grammar must know where the reply starts.
            if preamble or has_grammar or self._thinking.needs_opening:
                prompt = self._prompt_builder.open_thinking_block(prompt, preamble)
                budget = budget_after(prompt)
            if budget.allows_thinking:
                if requested.budget is not None and requested.budget > budget.thinking:
                    log.info(
                        "a thinking budget of %d is cut to %d", requested.budget, budget.thinking
                    )
                return BudgetedPrompt(prompt, budget, is_thinking_on=True)
        prompt = build(thinking=False)
        return BudgetedPrompt(prompt, budget_after(prompt), is_thinking_on=False)
