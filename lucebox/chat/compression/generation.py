"""Runs compression as a stage of its own, which has ended before the scheduler gets a request."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial

from lucebox.chat.compression.compressor import CompressionPlan
from lucebox.chat.events import CompressionStats, Delivery, Finish
from lucebox.chat.generation import DirectGeneration, Send
from lucebox.chat.request_builder import RequestBuilder
from lucebox.errors import LuceboxError
from lucebox.loader.instance import ModelInstance
from lucebox.runtime.request import RequestStats

log = logging.getLogger(__name__)


class CompressedGeneration:
    """Shortens the conversation in a thread, and then generates from that as from any other."""

    def __init__(
        self,
        instance: ModelInstance,
        request_builder: RequestBuilder,
        plan: CompressionPlan,
        learn: Callable[[Finish], None],
        prompt_tokens: int,
        choice_count: int,
    ) -> None:
        """`learn` is told how the first choice ended. `prompt_tokens` counts the whole prompt."""
        self.prompt_tokens = prompt_tokens
        self.choice_count = choice_count
        self._instance = instance
        self._request_builder = request_builder
        self._plan = plan
        self._learn = learn
        self._inner: DirectGeneration | None = None
        self._is_cancelled = False

    @property
    def stats(self) -> list[RequestStats]:
        return self._inner.stats if self._inner else []

    @property
    def is_finished(self) -> bool:
        return bool(self._inner and self._inner.is_finished)

    def start(self, send: Send) -> None:
        self._instance.engine.reserve(self.choice_count)
        self._instance.compression_threads.submit(self._run, send)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._inner:
            self._inner.cancel()

    def _run(self, send: Send) -> None:
        try:
            began = time.perf_counter()
            inner = self._compress()
            seconds = time.perf_counter() - began
            stats = CompressionStats(inner.prompt_tokens, self.prompt_tokens, seconds)
            self._inner = inner
            inner.start(partial(self._forward, send, stats))
            if self._is_cancelled:  # `cancel` may have come before there was anything to cancel
                inner.cancel()
        except CancelledError:
            pass
        except Exception as error:
            log.error("compression failed: %s", error, exc_info=not isinstance(error, LuceboxError))
            send(0, error)

    def _compress(self) -> DirectGeneration:
        try:
            conversation = self._plan.run(lambda: self._is_cancelled)
            request = self._request_builder.for_chat(conversation)
        finally:
            self._instance.engine.unreserve(self.choice_count)
        request = replace(request, attends_whole_prompt=True)
        return DirectGeneration(self._instance, [request], self.choice_count)

    def _forward(self, send: Send, stats: CompressionStats, index: int, delivery: Delivery) -> None:
        if isinstance(delivery, list) and isinstance(finish := delivery[-1], Finish):
            if index == 0:  # a turn counts once
                self._learn(finish)
            delivery = [*delivery[:-1], replace(finish, compression=stats)]
        send(index, delivery)
