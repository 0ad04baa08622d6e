"""Generated filler text, cut to a length in the server's own tokens."""

import random
import secrets

from lucebox.bench.client import Client, ServerError

SUBJECTS = ("The keeper", "A pilot", "The baker", "One sailor", "The clerk", "A visitor")
VERBS = ("painted", "counted", "repaired", "watched", "carried", "measured", "described")
OBJECTS = ("the nets", "a lantern", "the old maps", "some ropes", "the gate", "a small boat")
TIMES = ("at dawn", "before the storm", "after lunch", "in the fog", "all winter", "by the pier")


def sentences(count: int, seed: int) -> list[str]:
    dice = random.Random(seed)
    parts = SUBJECTS, VERBS, OBJECTS, TIMES
    return [" ".join(map(dice.choice, parts)) + "." for _ in range(count)]


def fresh(text: str) -> str:
    """With an opening that no prefix cache has seen."""
    return f"Log {secrets.randbelow(900_000) + 100_000}. {text}"


class Prose:
    def __init__(self, client: Client) -> None:
        short, long = (client.ask(" ".join(sentences(n, 0)), 1).prompt_tokens for n in (1, 17))
        if long <= short:
            raise ServerError(f"{client.url} reports no usage in streams, so it cannot be timed")
        self._per_sentence = (long - short) / 16
        self._overhead = short + 24  # the template, and the question that follows

    def of_length(self, tokens: int, seed: int) -> list[str]:
        """Sentences that make a prompt of about this many tokens."""
        return sentences(max(1, round((tokens - self._overhead) / self._per_sentence)), seed)

    def story_prompt(self, tokens: int, seed: int) -> str:
        log = " ".join(self.of_length(tokens, seed))
        return fresh(f"{log}\n\nWrite a long story about these people.")
