"""Bounds the work of one render in counted steps, and the size of all that it builds.

Both bounds grow with the conversation, so that a faulty template is soon stopped on a short one.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from lucebox.errors import RequestError
from lucebox.timeshare import cooperate

# A step is a pass of a loop, a call or an operation. Going through data costs further steps.
CHARACTERS_PER_STEP = 1024
ITEMS_PER_STEP = 8
STEPS_PER_PAUSE = 512

BASE_STEPS = 100_000
STEPS_PER_CHARACTER = 4
STEPS_PER_PAIR = 2  # For each message, some real templates go through all the others.
MAX_STEPS = 100_000_000

BASE_SIZE = 4_000_000
SIZE_PER_CHARACTER = 16
MAX_SIZE = 64_000_000
VALUE_SIZE = 16  # Each value of the conversation counts as this many more characters.


class TemplateLimitError(RequestError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"the model's chat template {fault}", "messages")
        self.fault = fault


class Meter:
    """`context` is what the template is given. It is measured only once a base limit is passed."""

    def __init__(self, context: Mapping[str, Any]) -> None:
        self._context = context
        self._steps = 0
        self._next_pause = STEPS_PER_PAUSE

    def step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps < self._next_pause:
            return
        self._next_pause = self._steps + STEPS_PER_PAUSE
        if self._steps > BASE_STEPS and self._steps > self._max_steps:
            raise TemplateLimitError(f"does not finish within {self._max_steps} steps")
        cooperate()

    def check_size(self, size: int) -> None:
        if size > BASE_SIZE and size > self._max_size:
            raise TemplateLimitError(f"builds a value of over {self._max_size} characters")

    def count(self, value: Any) -> Any:
        """Counts the operation that has built a value, and returns the value."""
        if isinstance(value, str | bytes):
            self.check_size(len(value))
            self.step(1 + len(value) // CHARACTERS_PER_STEP)
        elif isinstance(value, list | tuple):
            self.check_size(len(value))
            self.step(1 + len(value) // ITEMS_PER_STEP)
        else:
            self.step()
        return value

    def check_text_of(self, value: Any) -> None:
        """Call this before a container becomes text, since it may hold one value many times."""
        size = 0
        pending = [value]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, dict | list | tuple):
                pending += value
                if isinstance(value, dict):
                    pending += value.values()
                size += len(value)
                self.check_size(size)
                self.step(1 + len(value) // ITEMS_PER_STEP)
        self.check_size(size)

    @cached_property
    def _max_steps(self) -> int:
        messages = self._context["messages"]
        entries = len(messages) + len(self._context.get("tools", ()))
        entries += sum(len(message.get("tool_calls", ())) for message in messages)
        earned = STEPS_PER_CHARACTER * self._input_size + STEPS_PER_PAIR * entries**2
        return min(BASE_STEPS + earned, MAX_STEPS)

    @cached_property
    def _max_size(self) -> int:
        return min(BASE_SIZE + SIZE_PER_CHARACTER * self._input_size, MAX_SIZE)

    @cached_property
    def _input_size(self) -> int:
        size = 0
        pending: list[Any] = [self._context]
        while pending:
            value = pending.pop()
            size += VALUE_SIZE
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, dict):
                pending += [*value, *value.values()]
                cooperate()
            elif isinstance(value, list | tuple):
                pending += value
                cooperate()
        return size
