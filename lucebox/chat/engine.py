"""Turns requests into orders, with budgets and defaults applied, and orders into running jobs."""

import logging
import secrets
import time
from array import array
from collections.abc import Sequence as Tokens
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from lucebox.chat.cards import BUNDLED, find_card
from lucebox.chat.compression.compressor import Compressor
from lucebox.chat.conversation import Conversation, Decoding, Thinking
from lucebox.chat.envelope import Budget, resolve
from lucebox.chat.grammars import (
    GrammarCompiler,
    callable_tools,
    constrains,
    grammar_for,
    mask_without,
)
from lucebox.chat.output import GenerationRequest, OutputProcessor, Sink
from lucebox.chat.parser import OutputForm
from lucebox.chat.prompt import Prompt, PromptBuilder, continues_reply
from lucebox.chat.thinking import CHANNELS, Closing, Phase
from lucebox.engine import Sampling, Sequence
from lucebox.errors import ContextOverflowError, LuceboxError, RequestError
from lucebox.loader.identity import identity_of
from lucebox.loader.model import Model
from lucebox.runtime.request import Compression, Request
from lucebox.runtime.scheduler import Scheduler
from lucebox.runtime.scorer import IsCancelled
from lucebox.settings import Settings

NVFP4_REPETITION_PENALTY = 1.05
COMPRESSING_THREADS = 8  # which mostly wait for the engine

log = logging.getLogger(__name__)


class ChatEngine:
    """Safe to call from several threads."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.name = settings.model_name or model.checkpoint.name
        self.sidecar = find_card(model.checkpoint.name, settings.model_cards_dir)
        self.envelope = resolve(settings, self.sidecar, model.config.model_type, model.context)
        card, tokenizer = self.envelope.card, model.tokenizer
        sampling = card.sampling.model_dump(exclude_none=True)
        if (
            "nvfp4" in model.weight_types
        ):  # these loop without one, which a bundled card cannot know
            is_users = self.sidecar and not self.sidecar.origin.startswith(BUNDLED)
            own = sampling.get("repetition_penalty") if is_users else None
            sampling["repetition_penalty"] = own or NVFP4_REPETITION_PENALTY
        self.default_sampling = Sampling(**sampling)
        identity = identity_of(model) if settings.kv_cache_dir else ""
        self.prompt_builder = PromptBuilder(
            tokenizer, settings, card, model.config.model_type, identity
        )

        markers, call_format = self.prompt_builder.markers, self.prompt_builder.call_format
        self._vocabulary = model.config.vocab_size
        self._hidden = tokenizer.special_tokens | tokenizer.stop_tokens
        self._thinking_ids = self._ids(*((markers.opener, markers.closer) if markers else ()))
        self._call_ids = self._ids(*call_format.markers)
        self._no_stop = mask_without(tokenizer.stop_tokens, self._vocabulary)
        self._no_calls = mask_without(self._ids(call_format.opener), self._vocabulary)
        self._constraints = GrammarCompiler(
            tokenizer, self._vocabulary, self._hidden - self._call_ids
        )
        self._closer = tuple(tokenizer.encode(markers.closer)) if markers else ()
        self._hint = tuple(tokenizer.encode(card.thinking_terminator_hint or "")) or self._closer
        self.scheduler = Scheduler(model, settings, tokenizer.special_tokens - self._thinking_ids)
        # Not the server's own threads, which every request needs.
        self._compressing = ThreadPoolExecutor(COMPRESSING_THREADS, "compression")
        self._compressor = model.scorer and Compressor(
            model.scorer, self.scheduler, self.prompt_builder.encoder, self.count_tokens, settings
        )

    def count_tokens(self, conversation: Conversation) -> int:
        return len(self._tokens(conversation))

    def chat_order(self, conversation: Conversation) -> GenerationRequest:
        if not self._compressor:
            if (conversation.decoding.keep_ratio or 1) < 1:
                message = "prefill_keep_ratio needs a server with --prefill-compression"
                raise RequestError(message, "prefill_keep_ratio")
            return self._chat_order(conversation)
        prompt = self._tokens(conversation)
        if not (plan := self._compressor.plan(conversation, prompt)):
            return self._chat_order(conversation)
        learn = partial(self._compressor.learn, conversation)

        def compressed(is_cancelled: IsCancelled) -> GenerationRequest:
            return replace(self._chat_order(plan.run(is_cancelled)), review=learn)

        # The outline has every fault that the request has, and they are best reported now.
        return replace(self._chat_order(plan.outline), prompt=prompt, compressed=compressed)

    def completion_order(
        self, prompt: str | list[int], decoding: Decoding, echo: bool
    ) -> GenerationRequest:
        if (decoding.keep_ratio or 1) < 1:
            raise RequestError("a bare prompt is never compressed", "prefill_keep_ratio")
        tokens = (
            self.model.tokenizer.encode(prompt, add_bos=True) if isinstance(prompt, str) else prompt
        )
        total = self.envelope.total(decoding.max_tokens, self.model.context - len(tokens))
        return replace(self._order(tokens, decoding, total), echo=echo)

    def start(self, orders: list[GenerationRequest], sinks: list[Sink]) -> list[Request]:
        jobs = [
            Request(
                Sequence(() if order.compressed else order.prompt, order.sampling),
                OutputProcessor(order, self.model.tokenizer, sink),
                score_prompt=order.echo and order.sampling.logprobs is not None,
            )
            for order, sink in zip(orders, sinks, strict=True)
        ]
        if orders[0].compressed:
            self._compressing.submit(self._start_compressed, orders[0], jobs, sinks)
        else:
            self.scheduler.submit(jobs)
        return jobs

    def _start_compressed(
        self, raw: GenerationRequest, jobs: list[Request], sinks: list[Sink]
    ) -> None:
        """The jobs are choices, which differ only in their sampling."""
        assert raw.compressed
        try:
            began = time.perf_counter()
            order = raw.compressed(lambda: jobs[0].cancelled)
            facts = Compression(len(order.prompt), len(raw.prompt), time.perf_counter() - began)
            for job, sink in zip(jobs, sinks, strict=True):
                sequence = Sequence(order.prompt, job.sequence.sampling)
                job.assign(sequence, OutputProcessor(order, self.model.tokenizer, sink), facts)
                order = replace(order, review=None)  # a turn counts once
            self.scheduler.submit(jobs)
        except CancelledError:
            pass
        except Exception as error:
            log.error("compression failed: %s", error, exc_info=not isinstance(error, LuceboxError))
            sinks[0](error)

    def _chat_order(self, conversation: Conversation) -> GenerationRequest:
        call_format, tools = self.prompt_builder.call_format, callable_tools(conversation)
        grammar = (
            grammar_for(conversation, tools, call_format) if constrains(conversation, tools) else ""
        )
        prompt, thinking, budget = self._prompt(conversation, bool(grammar))
        is_declined = bool(conversation.tools) and not tools
        shown = self._thinking_ids | (self._call_ids if tools or grammar else frozenset())
        form = OutputForm(
            stop=conversation.decoding.stop,
            markers=self.prompt_builder.markers,
            phase=Phase.REPLY if grammar and prompt.phase is Phase.UNDECIDED else prompt.phase,
            follows_thinking=prompt.follows_thinking,
            call_format=call_format if tools else None,
            tools={tool.name: tool for tool in tools},
            constrained=bool(grammar),
        )
        return replace(
            self._order(prompt.tokens, conversation.decoding, budget.total),
            form=form,
            hidden_tokens=self._hidden - shown,
            ban=self._no_calls if is_declined and not grammar else None,
            constraint=self._constraints.compile(grammar) if grammar else None,
            thinking=thinking,
            closing=self._closing(budget, thinking or conversation.thinking.enabled is None),
            single_call=not conversation.tool_choice.parallel,
            collapse_bursts=self.settings.collapse_tool_bursts,
            remember=partial(self.prompt_builder.remember, prompt),
        )

    def _tokens(self, conversation: Conversation) -> "array[int]":
        is_constrained = constrains(conversation, callable_tools(conversation))
        return self._prompt(conversation, is_constrained)[0].tokens

    def _prompt(
        self, conversation: Conversation, is_constrained: bool
    ) -> tuple[Prompt, bool, Budget]:
        """The prompt, whether thinking is on in it, and the budget that it leaves."""
        if not conversation.messages:
            raise RequestError("the conversation has no messages", "messages")
        if conversation.reply_schema is not None or conversation.tool_choice.mode == "required":
            conversation = replace(conversation, continues=False)  # its grammar starts afresh
        wish, context = self._thinking(conversation), self.model.context
        build = partial(self.prompt_builder.build, conversation, room=context - context // 8)

        def budget_after(prompt: Prompt) -> Budget:
            room = max(0, context - len(prompt.tokens))
            return self.envelope.budget(
                wish, self.envelope.total(conversation.decoding.max_tokens, room)
            )

        if wish.enabled:
            prompt = build(thinking=True)
            budget = budget_after(prompt)
            preamble = self._preamble(budget)
            if preamble or is_constrained:  # a grammar must know where the reply starts
                prompt = self.prompt_builder.inside_block(prompt, preamble)
                budget = budget_after(prompt)
            if budget.allows_thinking:
                if wish.budget is not None and wish.budget > budget.thinking:
                    log.info("a thinking budget of %d is cut to %d", wish.budget, budget.thinking)
                return prompt, True, budget
        prompt = build(thinking=False)
        return prompt, False, budget_after(prompt)

    def _thinking(self, conversation: Conversation) -> Thinking:
        """The request's wish, completed by the server's defaults."""
        wish, default = conversation.thinking, self.settings.reasoning_default
        if not self.prompt_builder.markers or continues_reply(conversation):
            return replace(wish, enabled=False)
        if wish.enabled is not None:
            return wish
        if default != "off":
            return replace(wish, enabled=True, effort=wish.effort or default)
        # Gemma 4 calls tools badly unless it thinks first.
        return replace(
            wish, enabled=self.prompt_builder.markers is CHANNELS and bool(conversation.tools)
        )

    def _preamble(self, budget: Budget) -> str:
        card = self.envelope.card
        if not card.thinking_preamble or card.thinking_preamble_format == "none":
            return ""
        text = card.thinking_preamble.replace("{think_max}", str(budget.thinking))
        text = text.replace("{reply_max}", str(budget.reserve))
        return f"<!-- {text} -->\n" if card.thinking_preamble_format == "comment" else f"{text}\n"

    def _closing(self, budget: Budget, may_think: bool) -> Closing | None:
        """Also for a block that the model opens unasked."""
        card, reply_budget = self.envelope.card, self.envelope.reply_budget
        if not self._closer or (may_think and not reply_budget):
            return None
        limit = budget.thinking if may_think else 0
        return Closing(
            hard_at=limit,
            hard_tokens=self._hint
            if limit and 2 * len(self._hint) <= budget.reserve
            else self._closer,
            soft_at=limit - max(0, card.soft_limit_reply_budget - reply_budget),
            soft_tokens=self._closer,
            soft_rank=card.soft_limit_close_rank,
        )

    def _order(self, prompt: Tokens[int], decoding: Decoding, max_tokens: int) -> GenerationRequest:
        context, tokenizer = self.model.context, self.model.tokenizer
        if not prompt:
            raise RequestError("the prompt is empty", "prompt")
        if len(prompt) >= context:
            raise ContextOverflowError(len(prompt), context)
        sampling = replace(
            self.default_sampling, **{"seed": secrets.randbits(63), **decoding.sampling}
        )
        for name, tokens in (("prompt", prompt), ("logit_bias", sampling.logit_bias)):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
                raise RequestError(f"{name}: token ids must be 0 to {self._vocabulary - 1}", name)
        return GenerationRequest(
            prompt=prompt,
            sampling=sampling,
            max_tokens=max_tokens,
            fills_context=len(prompt) + max_tokens >= context and max_tokens != decoding.max_tokens,
            form=OutputForm(stop=decoding.stop),
            stop_tokens=frozenset() if decoding.ignore_eos else tokenizer.stop_tokens,
            hidden_tokens=self._hidden,
            no_stop_mask=self._no_stop,
        )

    def _ids(self, *markers: str) -> frozenset[int]:
        added = self.model.tokenizer.added_tokens
        return frozenset(added[marker] for marker in markers if marker in added)
