"""OpenAI's Chat and Responses report a token's log-probability in the same form."""

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from lucebox.chat.events import TokenScore
from lucebox.server.dialects.choices import token_text


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[NonNegativeInt]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


def token_logprob(score: TokenScore) -> TokenLogprob:
    alternatives = [_top_logprob(alternative) for alternative in score.alternatives]
    return {**_top_logprob(score), "top_logprobs": alternatives}


def _top_logprob(score: TokenScore) -> TopLogprob:
    assert score.logprob is not None  # Only an echoed prompt has a token without one.
    return {"token": token_text(score.data), "logprob": score.logprob, "bytes": list(score.data)}
