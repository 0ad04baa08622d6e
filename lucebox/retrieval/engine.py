"""A pooling model that is being served: all that the server needs of it."""

import threading
from concurrent.futures import Future
from typing import Self

from lucebox.loader.pooling import PoolingModel, load_pooling_model
from lucebox.loader.sharing import MemoryUse, Sharing
from lucebox.models.pooling.head import Floats
from lucebox.retrieval.inputs import InputBuilder
from lucebox.runtime.pooling_steps import PoolingInput, PoolingSteps
from lucebox.runtime.pooling_thread import PoolingThread
from lucebox.runtime.stats import SchedulerStats
from lucebox.settings import Settings


class PoolingEngine:
    """Owns the model that it is given. Several threads may call it at once."""

    def __init__(self, model: PoolingModel, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.name = settings.model_name or model.pooling_graph.checkpoint.name
        self.inputs = InputBuilder(model.pooling_graph, model.tokenizer)
        steps = PoolingSteps(model.pooling_graph, model.program, model.plan.chunk)
        self._thread = PoolingThread(steps, model.plan.limits.pages, model.device.require_healthy)
        self._closing = threading.Lock()

    @classmethod
    def load(cls, settings: Settings, sharing: Sharing | None = None) -> Self:
        model = load_pooling_model(settings, sharing)
        try:
            return cls(model, settings)
        except BaseException:
            model.close()
            raise

    @property
    def stats(self) -> SchedulerStats:
        return self._thread.stats

    @property
    def memory_use(self) -> MemoryUse:
        return self.model.memory_use

    @property
    def is_alive(self) -> bool:
        return not self.stopped.done()

    @property
    def stopped(self) -> Future[None]:
        """Done once the engine's thread has ended. It holds the error if the device has failed."""
        return self._thread.stopped

    def submit(self, inputs: list[PoolingInput]) -> Future[Floats]:
        """The result has a row for each input: its vector before any normalising, or its logit."""
        return self._thread.submit(inputs)

    def close(self) -> None:
        """Fails the requests in flight with a 503, and gives all the model's memory back."""
        with self._closing:
            self._thread.close()
            self.model.close()
