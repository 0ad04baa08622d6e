"""Runs compression as a stage of its own, which has ended before the scheduler gets a request."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from functools import partial

from lucebox.chat.compression.compressor import CompressionPlan
from lucebox.chat.events import CompressionStats, Delivery, Finish
from lucebox.chat.generation import DirectGeneration, Send
from lucebox.chat.request_builder import RequestBuilder
from lucebox.errors import LuceboxError
from lucebox.loader.instance import ModelInstance
from lucebox.runtime.engine_thread import Reservation
from lucebox.runtime.request import RequestStats

log = logging.getLogger(__name__)


class CompressedGeneration:
    """Shortens the conversation in a thread, and then generates from that as from any other.

    Until the scheduler gets its choices, each holds a reserved place in the engine's queue.
    """

    def __init__(
        self,
        instance: ModelInstance,
        request_builder: RequestBuilder,
        plan: CompressionPlan,
        learn: Callable[[Finish], None],
        prompt_tokens: int,
        choice_count: int,
        warnings: Sequence[str],
    ) -> None:
        """`learn` is told how the first choice ended. `prompt_tokens` counts the whole prompt."""
        self.prompt_tokens = prompt_tokens
        self.choice_count = choice_count
        self.warnings = warnings
        self._instance = instance
        self._request_builder = request_builder
        self._plan = plan
        self._learn = learn
        self._compression: Future[None] | None = None
        self._generation: DirectGeneration | None = None
        self._is_cancelled = False

    @property
    def stats(self) -> list[RequestStats]:
        return self._generation.stats if self._generation else []

    @property
    def is_finished(self) -> bool:
        return self._generation is not None and self._generation.is_finished

    def start(self, send: Send) -> None:
        engine = self._instance.engine
        reservation = engine.reserve(self.choice_count)
        self._compression = self._instance.compression_threads.submit(self._run, send, reservation)
        self._compression.add_done_callback(lambda _: engine.release(reservation))

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._compression:
            self._compression.cancel()  # This succeeds only while it waits for a thread.
        if self._generation:
            self._generation.cancel()

    def _run(self, send: Send, reservation: Reservation) -> None:
        try:
            began = time.perf_counter()
            generation = self._compress()
            seconds = time.perf_counter() - began
            stats = CompressionStats(generation.prompt_tokens, self.prompt_tokens, seconds)
            self._generation = generation
            generation.start(partial(_forward, send, stats, self._learn), reservation)
            if self._is_cancelled:  # `cancel` may have come before there was anything to cancel.
                generation.cancel()
        except CancelledError:
            pass
        except Exception as error:
            log.error("compression failed: %s", error, exc_info=not isinstance(error, LuceboxError))
            self._instance.engine.release(reservation)  # before its client can hear and try again
            send(0, error)

    def _compress(self) -> DirectGeneration:
        conversation = self._plan.run(lambda: self._is_cancelled)
        request = replace(self._request_builder.for_chat(conversation), attends_whole_prompt=True)
        return DirectGeneration(self._instance, [request], self.choice_count)


def _forward(
    send: Send,
    stats: CompressionStats,
    learn: Callable[[Finish], None],
    index: int,
    delivery: Delivery,
) -> None:
    """Passes a choice's events on, and adds the compression's figures to its finish."""
    if isinstance(delivery, list) and isinstance(delivery[-1], Finish):
        finish = delivery[-1]
        if index == 0:  # A turn counts once, however many choices it has.
            learn(finish)
        delivery = [*delivery[:-1], replace(finish, compression=stats)]
    send(index, delivery)
