"""Chunked prefill: how many rows of a step go to prompts, and to which of them."""

from lucebox.runtime.request import Request

SHARED_STEP_SECONDS = 0.4  # the aim for a step that other requests are streaming from
FIRST_SHARED_CHUNK = 32  # rows, until the rate of prefill is known
SMALLEST_CHUNK = 16  # fewer rows would time the reading of the weights, not the arithmetic
OLDEST_PROMPT_SHARE = 4  # the oldest prompt is sure of one row in this many


class PrefillBudget:
    def __init__(self, chunk: int, missing_share: float = 0.0) -> None:
        """`missing_share` is that of the offloaded experts which their cache has no room for.

        Those cross the bus in every step of a prefill, however few its rows are. So a step keeps
        that share of the chunk, even if others are streaming.
        """
        self._chunk = chunk
        self._least_chunk = max(SMALLEST_CHUNK, round(missing_share * chunk))
        self._shared_chunk = min(chunk, max(self._least_chunk, FIRST_SHARED_CHUNK))

    def divide(self, running: list[Request]) -> dict[Request, int]:
        """Returns the tokens that each request may compute in the next step.

        A decoding request gets its one. Short prompts go first, but the oldest never stands still.
        """
        shares = {request: 1 for request in running if request.uncomputed_len == 1}
        prompts = [request for request in running if request not in shares]
        if not prompts:
            return shares
        for request in prompts:
            if span := request.bidirectional_span_at(request.computed_len):
                # It may be larger than the chunk, so the other prompts wait for a step.
                return shares | {request: span.end - request.computed_len}

        budget = self._shared_chunk if shares else self._chunk
        oldest = prompts[0]
        shares[oldest] = min(oldest.ready_len, budget // OLDEST_PROMPT_SHARE)
        budget -= shares[oldest]
        for request in sorted(prompts, key=lambda request: request.uncomputed_len):
            granted = shares.get(request, 0)
            extra = min(request.ready_len - granted, budget)
            shares[request] = granted + extra
            budget -= extra
        return {request: count for request, count in shares.items() if count}

    def learn(self, prefilled: int, seconds: float) -> None:
        """Takes note of how long a step with this many rows of prompts took."""
        if prefilled >= SMALLEST_CHUNK:
            affordable = int(prefilled / seconds * SHARED_STEP_SECONDS)
            self._shared_chunk = min(self._chunk, max(self._least_chunk, affordable))
