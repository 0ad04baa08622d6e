"""Counts in the model's tokens how long a compressed prompt will be, and whether it fits."""

from collections.abc import Callable
from typing import NamedTuple

from lucebox.chat.attachments import without_marks
from lucebox.chat.compression.selection import MAX_OVERSHOOT
from lucebox.chat.compression.spans import Contents, with_contents
from lucebox.chat.conversation import Conversation
from lucebox.chat.encoder import PromptEncoder


class TokenCounter:
    """Counts with the model's tokenizer, which need not be the scorer's."""

    def __init__(self, encoder: PromptEncoder, count_prompt: Callable[[Conversation], int]) -> None:
        self._encoder = encoder
        self.prompt = count_prompt

    def text(self, text: str) -> int:
        """Pictures are never shortened, so they count only in a whole prompt."""
        return len(self._encoder.encode(self._encoder.escape_special_tokens(without_marks(text))))

    def contents(self, contents: Contents) -> int:
        return sum(self.text(content) for content in contents.values())

    def prompt_with(self, conversation: Conversation, contents: Contents) -> int:
        return self.prompt(with_contents(conversation, contents))


class TokenBudget(NamedTuple):
    """The budget of a prompt, or of one old message."""

    fixed: int  # These tokens are always kept.
    compressible: int = 0
    keep_ratio: float = 1.0

    @property
    def expected(self) -> int:
        return self.fixed + round(self.keep_ratio * self.compressible)

    def limit(self, room: int) -> int:
        """Returns the most tokens to keep. Anchors may exceed the expected, but not `room`."""
        ratio = MAX_OVERSHOOT * self.keep_ratio
        most = int(ratio * (self.fixed + self.compressible))
        if most < self.expected:  # The fixed part is too large for a bound on the whole.
            most = self.fixed + int(ratio * self.compressible)
        return max(self.expected, min(most, room))


def choose_budget(budgets: list[TokenBudget], context: int, reply_tokens: int) -> int | None:
    """Returns the index of the first budget that fits the context, or None if none does.

    An uncompressed prompt fits if it leaves any room. One that is compressed anyway should leave
    `reply_tokens`, and if none does, the smallest is chosen.
    """
    fitting = [index for index, budget in enumerate(budgets) if budget.expected < context]
    for index in fitting:
        budget = budgets[index]
        if not budget.compressible or budget.expected + reply_tokens <= context:
            return index
    return min(fitting, key=lambda index: budgets[index].expected, default=None)
