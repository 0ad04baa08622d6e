"""The tokens that end a turn, of which a checkpoint often declares only one.

They follow the vocabulary and not the model family, since fine-tunes borrow chat formats.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

# These mean the same in every vocabulary that has them.
TURN_ENDS = (
    *("<|im_end|>", "<|endoftext|>"),  # ChatML
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),  # Llama 3
    *("<turn|>", "<|tool_response>", "<end_of_turn>", "<eos>"),  # Gemma
    "</assistant>",  # Laguna
    "<end_of_utterance>",  # SmolVLM
)


class _ChatFormat(NamedTuple):
    """A format whose markers mean something else in other vocabularies."""

    signature: str  # Only the format's own vocabularies have this token.
    turn_ends: tuple[str, ...]
    message_ends: tuple[str, ...] = ()  # The turn goes on after these, whatever a file declares.


CHAT_FORMATS = (
    _ChatFormat("<|channel|>", ("<|return|>", "<|call|>"), message_ends=("<|end|>",)),  # harmony
    _ChatFormat("[gMASK]", ("<|user|>", "<|observation|>")),  # GLM
    _ChatFormat("[/INST]", ("</s>",)),  # Mistral
)


def find_turn_ends(
    declared: Iterable[int], marker_id: Callable[[str], int | None]
) -> frozenset[int]:
    """`marker_id` returns None for a text that is no token, or only a piece of ordinary words."""

    def ids(markers: Iterable[str]) -> set[int]:
        return {token for token in map(marker_id, markers) if token is not None}

    turn_ends = {*declared, *ids(TURN_ENDS)}
    for chat_format in CHAT_FORMATS:
        if marker_id(chat_format.signature) is not None:
            turn_ends |= ids(chat_format.turn_ends)
            turn_ends -= ids(chat_format.message_ends)
    return frozenset(turn_ends)
