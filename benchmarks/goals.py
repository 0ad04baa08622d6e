"""The speeds that the CUDA back end aims at, and how a run of gpu.py stands against them."""

import re
from typing import Any, NamedTuple

from shapes import SHAPES

Json = dict[str, Any]

ANY_CARD = ""
CONSUMER_CARD = "GeForce"


class Goal(NamedTuple):
    """It holds at the first depth, on the cards whose names match the pattern `card`."""

    shape: str
    card: str
    figure: str
    bound: float
    is_upper_bound: bool = False


# The rates are the best that other engines have published for these cards.
GOALS = (
    Goal("27b", CONSUMER_CARD, "decode's share of a plain read", 0.85),
    Goal("35b-a3b", CONSUMER_CARD, "decode's share of a plain read", 0.5),
    Goal("27b", ANY_CARD, "16 rows over one", 1.3, is_upper_bound=True),
    Goal("27b", "RTX 3090$", "decoded tokens/s", 46),
    Goal("27b", "RTX 3090$", "prefilled tokens/s", 1940),
    Goal("35b-a3b", "RTX 5090$", "decoded tokens/s", 338),
    Goal("27b", "H100", "decoded tokens/s", 77),
    Goal("27b", "H100", "prefilled tokens/s", 2900),
)


def standings(shape: str, results: Json) -> list[Json]:
    """Returns the goals that this run has a figure for. A model that was cut short has no rates."""
    if "card" not in results or not results["depths"]:
        return []
    first_depth = next(iter(results["depths"].values()))
    figures = {
        "decode's share of a plain read": first_depth.get("decode_share_of_read"),
        "16 rows over one": first_depth["verify_over_decode"]["16"],
    }
    if results["layers"] == SHAPES[shape]["num_hidden_layers"]:
        figures["decoded tokens/s"] = first_depth["decode_tokens_per_s"]
        figures["prefilled tokens/s"] = first_depth["prefill_tokens_per_s"]
    return [
        _standing(goal, figures[goal.figure])
        for goal in GOALS
        if goal.shape == shape
        and re.search(goal.card, results["card"])
        and figures.get(goal.figure) is not None
    ]


def _standing(goal: Goal, measured: float) -> Json:
    if goal.is_upper_bound:
        wanted = f"at most {goal.bound}"
        is_met = measured <= goal.bound
    else:
        wanted = f"at least {goal.bound}"
        is_met = measured >= goal.bound
    return {"figure": goal.figure, "measured": measured, "goal": wanted, "is_met": is_met}


def describe(standing: Json) -> str:
    verdict = "met" if standing["is_met"] else "MISSED"
    return f"goal {verdict}: {standing['figure']} {standing['measured']}, for {standing['goal']}"
