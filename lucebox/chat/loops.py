"""Tells when a model has begun to repeat itself."""

LOOP_LENGTHS = range(12, 81)  # tokens
LOOP_REPEATS = 3  # legitimate code often repeats itself twice


def ends_in_loop(tokens: list[int]) -> bool:
    """Returns whether the tokens end in several equal runs."""
    return any(
        tokens[-1] == tokens[-1 - length]  # a quick test that nearly always fails
        and tokens[-LOOP_REPEATS * length :] == tokens[-length:] * LOOP_REPEATS
        for length in LOOP_LENGTHS
        if len(tokens) >= LOOP_REPEATS * length
    )
