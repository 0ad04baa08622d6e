"""The server's handle on what one API request generates: start it, watch it, cancel it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from lucebox.chat.controller import ReplyController
from lucebox.chat.events import Delivery
from lucebox.chat.output import OutputProcessor
from lucebox.chat.request import GenerationRequest
from lucebox.errors import RequestError
from lucebox.loader.instance import ModelInstance
from lucebox.runtime.engine_thread import Reservation
from lucebox.runtime.request import Request, RequestGroup, RequestHandle, RequestStats

MAX_LOGPROBS = 1 << 22  # Each takes about 300 bytes until the response has ended.

Send = Callable[[int, Delivery], None]  # takes a choice's index; other threads call it


class Generation(Protocol):
    prompt_tokens: int
    choice_count: int
    warnings: Sequence[str]  # Each names a part of the request that is not served.

    @property
    def stats(self) -> list[RequestStats]:
        """The figures of each choice that has been submitted."""

    @property
    def is_finished(self) -> bool:
        """Whether every choice has sent its finish."""

    def start(self, send: Send) -> None:
        """Returns at once, or raises if the queue is full or the server is stopping."""

    def cancel(self) -> None: ...


class DirectGeneration:
    """Submits its choices to the scheduler as they are."""

    def __init__(
        self, instance: ModelInstance, prompts: list[GenerationRequest], choices_each: int
    ) -> None:
        self._instance = instance
        prompts = [_within_logprobs(prompt, len(prompts) * choices_each) for prompt in prompts]
        self._choices = [choice for prompt in prompts for choice in prompt.choices(choices_each)]
        self._submitted: list[tuple[RequestHandle, OutputProcessor]] = []
        self.prompt_tokens = sum(len(request.prompt) for request in prompts)
        self.choice_count = len(self._choices)
        self.warnings: Sequence[str] = [text for request in prompts for text in request.warnings]

    @property
    def stats(self) -> list[RequestStats]:
        return [
            processor.finish.stats if processor.finish else handle.stats
            for handle, processor in self._submitted
        ]

    @property
    def is_finished(self) -> bool:
        return all(processor.finish for _, processor in self._submitted)

    def start(self, send: Send, reservation: Reservation | None = None) -> None:
        tokenizer = self._instance.model.tokenizer
        group = RequestGroup()
        requests = []
        for index, choice in enumerate(self._choices):
            controller = ReplyController(choice, tokenizer)
            processor = OutputProcessor(choice, controller, tokenizer, partial(send, index))
            request = Request(
                choice.prompt,
                choice.sampling,
                controller,
                processor,
                images=choice.images,
                group=group,
                score_prompt=choice.echo and choice.sampling.logprobs is not None,
                attends_whole_prompt=choice.attends_whole_prompt,
                turn_tokens=choice.turn_tokens,
                branch_points=choice.branch_points,
            )
            requests.append(request)
            self._submitted.append((request, processor))
        self._instance.engine.submit(requests, reservation)

    def cancel(self) -> None:
        for handle, _ in self._submitted:
            handle.cancel()
        for choice in self._choices:
            if choice.grammar:
                choice.grammar.close()


def _within_logprobs(request: GenerationRequest, choices: int) -> GenerationRequest:
    """Limits a choice's tokens to its share of the log-probabilities."""
    if request.sampling.logprobs is None:
        return request
    share = MAX_LOGPROBS // (choices * (request.sampling.logprobs + 1))
    room = share - len(request.prompt) if request.echo else share
    if room < min(1, request.max_tokens):
        message = f"the echo has over {MAX_LOGPROBS} log-probabilities: lower n or logprobs"
        raise RequestError(message, "logprobs")
    return replace(request, max_tokens=min(request.max_tokens, room))
