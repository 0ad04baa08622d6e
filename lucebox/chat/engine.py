"""A model instance with its card, template and budgets: all that the server needs of a model."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Self

from lucebox.chat.cards import card_for
from lucebox.chat.compression.compressor import Compressor
from lucebox.chat.compression.generation import CompressedGeneration
from lucebox.chat.conversation import Conversation, Decoding
from lucebox.chat.envelope import resolve
from lucebox.chat.fim import FimBuilder
from lucebox.chat.generation import DirectGeneration, Generation
from lucebox.chat.line_limits import NO_LINE_LIMITS, LineLimits
from lucebox.chat.prompt import PromptBuilder
from lucebox.chat.request import GenerationRequest
from lucebox.chat.request_builder import RequestBuilder
from lucebox.chat.sampling_defaults import resolve_sampling
from lucebox.chat.thinking_policy import default_effort
from lucebox.errors import RequestError
from lucebox.loader.instance import ModelInstance
from lucebox.loader.sharing import MemoryUse, Sharing
from lucebox.models import family_of
from lucebox.runtime.stats import SchedulerStats
from lucebox.settings import Need, Settings, warn_of_ignored


class ChatEngine:
    """Owns the instance. Several threads may call it at once."""

    def __init__(self, instance: ModelInstance) -> None:
        model = instance.model
        settings = instance.settings
        defaults = family_of(model.checkpoint).chat
        self.instance = instance
        self.model = model
        self.settings = settings
        self.name = settings.model_name or model.checkpoint.name
        self.sidecar = card_for(model.checkpoint, settings.model_cards_dir)
        self.envelope = resolve(
            settings, self.sidecar, model.config.model_type, model.context, defaults
        )
        self.default_sampling, self.sampling_sources = resolve_sampling(
            self.sidecar, model.checkpoint, model.weight_types
        )
        self.default_effort = default_effort(settings, defaults)
        self.prompt_builder = PromptBuilder(
            model.tokenizer,
            settings,
            self.envelope.card,
            defaults,
            instance.identity,
            disk_io=instance.disk_writer,
            image_tokens=model.vision.tokens if model.vision else None,
        )
        self._request_builder = RequestBuilder(
            model, settings, self.prompt_builder, self.envelope, self.default_sampling
        )
        self._prompts = self._request_builder.prompts
        self.fim = FimBuilder(model.tokenizer, model.context, self._prompts.most_counted)
        self._warn_of_ignored_settings()
        self._compressor = None
        if model.scorer:
            self._compressor = Compressor(
                model.scorer,
                instance.engine,
                model.context,
                self.prompt_builder.encoder,
                self._prompts.count_tokens,
                settings,
            )

    @classmethod
    def load(cls, settings: Settings, sharing: Sharing | None = None) -> Self:
        instance = ModelInstance.load(settings, sharing)
        try:
            return cls(instance)
        except BaseException:
            instance.close()
            raise

    @property
    def stats(self) -> SchedulerStats:
        return self.instance.engine.stats

    @property
    def memory_use(self) -> MemoryUse:
        return self.instance.memory_use

    @property
    def is_alive(self) -> bool:
        return self.instance.engine.is_alive

    @property
    def stopped(self) -> Future[None]:
        """Done once the engine's thread has ended. It holds the error if a device has failed."""
        return self.instance.engine.stopped

    def close(self) -> None:
        self.instance.close()

    def prompt_tokens(self, conversation: Conversation, limit: int) -> Sequence[int]:
        """Returns the uncompressed prompt that `prepare` would build, if it is within `limit`.

        Otherwise it stops early, and returns more than `limit` tokens.
        """
        return self._prompts.tokens(conversation, limit)

    def count_tokens(self, conversation: Conversation) -> int:
        return self._prompts.count_tokens(conversation)

    def prepare(self, conversation: Conversation, choices: int = 1) -> Generation:
        """Raises for any fault of the request now, while a status can still be sent."""
        builder = self._request_builder
        if self._compressor:
            prompt = self._prompts.tokens(conversation)
            if plan := self._compressor.plan(conversation, prompt):
                # The shortest form has every fault that the result will have.
                warnings = builder.for_chat(plan.shortest_conversation).warnings
                learn = partial(self._compressor.learn, conversation)
                return CompressedGeneration(
                    self.instance, builder, plan, learn, len(prompt), choices, warnings
                )
        elif _asks_for_compression(conversation.decoding):
            message = "prefill_keep_ratio needs a server with --prefill-compression"
            raise RequestError(message, "prefill_keep_ratio")
        return DirectGeneration(self.instance, [builder.for_chat(conversation)], choices)

    def prepare_completions(
        self, prompts: list[str | list[int]], decoding: Decoding, echo: bool, choices_each: int
    ) -> Generation:
        requests = [self._bare_request(prompt, decoding, echo) for prompt in prompts]
        return DirectGeneration(self.instance, requests, choices_each)

    def prepare_middles(
        self,
        prompts: Sequence[Sequence[int]],
        decoding: Decoding,
        line_limits: LineLimits = NO_LINE_LIMITS,
        choices_each: int = 1,
    ) -> Generation:
        """Takes prompts that `fim` has built."""
        bare = [self._bare_request(prompt, decoding, echo=False) for prompt in prompts]
        requests = [self.fim.as_middle(request, decoding, line_limits) for request in bare]
        return DirectGeneration(self.instance, requests, choices_each)

    def _bare_request(
        self, prompt: str | Sequence[int], decoding: Decoding, echo: bool
    ) -> GenerationRequest:
        if _asks_for_compression(decoding):
            raise RequestError("a bare prompt is never compressed", "prefill_keep_ratio")
        return self._request_builder.for_completion(prompt, decoding, echo)

    def _warn_of_ignored_settings(self) -> None:
        # With a reply budget of 0 thinking is never cut, and a budget shows only in a preamble.
        has_limit = self.envelope.reply_budget > 0 or bool(self.envelope.card.thinking_preamble)
        facts = {
            Need.CHAT_TEMPLATE: self.prompt_builder.has_template,
            Need.THINKING: self.prompt_builder.markers is not None,
            Need.THINKING_LIMIT: has_limit,
            Need.CARD_IN_FOLDER: self.sidecar is not None and self.sidecar.is_users_own,
        }
        warn_of_ignored(self.settings, facts)


def _asks_for_compression(decoding: Decoding) -> bool:
    return (decoding.keep_ratio or 1) < 1
