"""Shares the steps among clients, however many choices one asks for or however slow its grammar.

A newcomer waits for the step in flight, so a group is kept narrow even while it runs alone.
"""

from collections import Counter, deque

from lucebox.runtime.request import Request, RequestGroup

MAX_SLOWDOWN = 2.0  # of a step, by the requests that are not the first of their group
PART_BESIDE_OTHERS = 0.2  # of those requests run beside a client that has only one
MAX_GROWTH = 1.5  # of the width in one step
PROBE_INTERVAL = 32  # One step in this many takes a single request of each group, to time that.
PROBES_KEPT = 2  # The quickest counts, since one may have met a stall.
MAX_HOST_DEBT = 0.05  # seconds


class FairShare:
    """A group's first requests run, up to a width that is learned from the time of the steps."""

    def __init__(self, max_width: int) -> None:
        self._max_width = max_width
        self._width = 1.0
        self._sizes: Counter[RequestGroup] = Counter()
        self._probes: deque[float] = deque(maxlen=PROBES_KEPT)
        self._steps = 0  # since there was no group of several requests

    def in_order(self, requests: list[Request]) -> list[Request]:
        """Ranks each request in its group, and returns them by rank, then with the oldest first."""
        self._sizes.clear()
        for request in requests:
            request.rank = self._sizes[request.group]
            self._sizes[request.group] += 1
        return sorted(requests, key=lambda request: request.rank)

    def may_start(self, request: Request) -> bool:
        # One that never decodes is held back by the prefill budget alone.
        return request.rank < self._allowed_width or request.controller.max_tokens <= 1

    def select(self, running: list[Request]) -> list[Request]:
        """Returns the requests that take part in the next step."""
        has_prompt = any(request.uncomputed_len > 1 for request in running)
        width = 1 if has_prompt or self._is_probing else self._allowed_width
        # A prefill is never paused, since others may be waiting for its pages.
        selected = [r for r in running if r.rank < width or not r.is_decoding] or running[:1]
        solvent = [request for request in selected if request.group.host_debt <= MAX_HOST_DEBT]
        return solvent or selected

    def is_even(self, running: list[Request]) -> bool:
        """Returns whether each is alone in its group and in no debt, so that all take part."""
        if len(self._sizes) < len(running):
            return False
        return all(group.host_debt + group.host_seconds <= MAX_HOST_DEBT for group in self._sizes)

    def may_draft(self, request: Request) -> bool:
        """While some of its group wait, a draft would take the place of a row that is certain."""
        size = self._sizes[request.group]
        return size == 1 or (size <= self._allowed_width and not self._is_probing)

    def learn(self, stepped: list[Request], seconds: float, is_decode: bool) -> None:
        """Takes note of a step's whole time, with the work on the host around it."""
        self._settle_debts(seconds)
        if self._sizes.total() == len(self._sizes):
            self._steps = 0
            self._probes.clear()
        elif is_decode:
            self._adjust_width(1 + max(request.rank for request in stepped), seconds)
            self._steps += 1

    @property
    def _allowed_width(self) -> int:
        """A wide step would also crowd out the drafts that the other client has when alone."""
        part = PART_BESIDE_OTHERS if 1 in self._sizes.values() else 1
        return int(1 + part * (self._width - 1))

    @property
    def _is_probing(self) -> bool:
        return len(self._probes) < PROBES_KEPT or self._steps % PROBE_INTERVAL == 0

    def _adjust_width(self, used_width: int, seconds: float) -> None:
        if self._is_probing:
            self._probes.append(seconds)
            return
        # A step's time grows no faster than its rows, so this settles without swinging.
        factor = min(MAX_GROWTH, MAX_SLOWDOWN * min(self._probes) / seconds)
        if factor < 1 or used_width == int(self._width):
            self._width = min(self._max_width, max(1.0, self._width * factor))

    def _settle_debts(self, step_seconds: float) -> None:
        """A group owes the time on the host that is more than all the rest of the step."""
        is_alone = len(self._sizes) == 1
        for group in self._sizes:
            excess = group.host_seconds - max(0.0, step_seconds - group.host_seconds)
            group.host_debt = 0.0 if is_alone else max(0.0, group.host_debt + excess)
            group.host_seconds = 0.0
