"""Generates filler text, to a length that is measured in the server's own tokens."""

import random
import secrets

from lucebox.bench.client import Client
from lucebox.bench.connection import ServerError

SUBJECTS = ("The keeper", "A pilot", "The baker", "One sailor", "The clerk", "A visitor")
VERBS = ("painted", "counted", "repaired", "watched", "carried", "measured", "described")
OBJECTS = ("the nets", "a lantern", "the old maps", "some ropes", "the gate", "a small boat")
TIMES = ("at dawn", "before the storm", "after lunch", "in the fog", "all winter", "by the pier")

LOG_NUMBERS = range(100_000, 1_000_000)  # All have six digits, so prompts are equally long.
CALIBRATION_SENTENCES = 16
QUESTION_TOKENS = 24  # This allows for the question that follows the filler.


def sentences(count: int, seed: int) -> list[str]:
    rng = random.Random(seed)
    return [_sentence(rng) for _ in range(count)]


def with_unique_prefix(text: str) -> str:
    """Returns the text after a random number, so that it misses every prefix cache."""
    return f"Log {secrets.choice(LOG_NUMBERS)}. {text}"


class Prose:
    """Sizes filler for one server, from the token counts that it reports for two prompts."""

    def __init__(self, client: Client) -> None:
        short = _prompt_tokens(client, 1)
        long = _prompt_tokens(client, 1 + CALIBRATION_SENTENCES)
        if long <= short:
            raise ServerError(f"{client.url} reports no usage in streams, so it cannot be timed")
        self._tokens_per_sentence = (long - short) / CALIBRATION_SENTENCES
        self._overhead_tokens = short + QUESTION_TOKENS  # `short` is mostly the chat template.

    def of_length(self, tokens: int, seed: int) -> list[str]:
        """Returns sentences that make a prompt of about this many tokens."""
        count = round((tokens - self._overhead_tokens) / self._tokens_per_sentence)
        return sentences(max(1, count), seed)

    def story_prompt(self, tokens: int, seed: int) -> str:
        """Returns an uncached prompt of about this many tokens, which asks for a long reply."""
        filler = " ".join(self.of_length(tokens, seed))
        return with_unique_prefix(f"{filler}\n\nWrite a long story about these people.")


def _sentence(rng: random.Random) -> str:
    parts = [rng.choice(options) for options in (SUBJECTS, VERBS, OBJECTS, TIMES)]
    return " ".join(parts) + "."


def _prompt_tokens(client: Client, sentence_count: int) -> int:
    return client.ask(" ".join(sentences(sentence_count, seed=0)), max_tokens=1).prompt_tokens
