"""Which requests run: gives them KV cache, resumes them from a cached prefix, and preempts them."""

from collections.abc import Callable

from lucebox.engine import PAGE_TOKENS
from lucebox.runtime.cache.disk_cache import DiskCache, DiskLoad
from lucebox.runtime.cache.manager import CacheHandle, KVCacheManager
from lucebox.runtime.cache.radix_tree import RadixNode, common_length, token_count
from lucebox.runtime.request import NonFiniteLogitsError, Request
from lucebox.runtime.speculation.speculator import Speculator

MAX_OVERTAKES = 16  # of a request that waits for pages; after that, younger ones wait too
MAX_REFUSALS = 16  # in a step, so that a long queue does not slow the requests that run
QUICK_LOOKUP_SECONDS = 0.002  # enough for a miss on disk, which then costs its request no step
TURN_HEADER_TOKENS = 32  # the longest header that a template puts before a turn's text


class Admission:
    """A request waits, then loads its prefix from disk if there is a disk cache, then runs."""

    def __init__(
        self,
        kv_cache: KVCacheManager,
        disk_cache: DiskCache | None,
        speculator: Speculator | None,
        max_running: int,
    ) -> None:
        self.preemptions = 0
        self._kv_cache = kv_cache
        self._disk_cache = disk_cache
        self._speculator = speculator
        self._max_running = max_running
        self._running: dict[Request, CacheHandle] = {}
        self._loading: dict[Request, DiskLoad] = {}

    @property
    def running_count(self) -> int:
        return len(self._running)

    def admit(self, requests: list[Request], may_start: Callable[[Request], bool]) -> list[Request]:
        """Returns those that have their KV cache. Both lists go by rank, and then by age."""
        self._extend_or_preempt([request for request in requests if request in self._running])
        if not all(request in self._running for request in requests):
            self._advance_loads([request for request in requests if request in self._loading])
            self._admit_waiting(list(filter(may_start, requests)))
        return [request for request in requests if request in self._running and not request.error]

    def cache_prefix(self, request: Request) -> None:
        """Caches the part of its prompt that is computed, so that others can use it at once."""
        if not self._is_cached(request) or request.cacheable_len is not None:
            return
        self._sync_drafter(request)
        handle = self._running[request]
        self._kv_cache.cache_pages(handle, request.computed_len)
        if request.computed_len in request.checkpoint_positions:
            is_needed = request.computed_len == max(request.branch_points, default=None)
            self._kv_cache.checkpoint_state(handle, request.computed_len, is_needed)

    def release(self, request: Request) -> None:
        """Takes back its KV cache, and keeps what it computed in the prefix cache."""
        self._stop_loading(request)
        request.stop_drafting()
        request.ready_image = None
        if handle := self._running.pop(request, None):
            length = request.computed_len if self._is_cached(request) else 0
            if request.cacheable_len is not None:
                length = min(length, request.cacheable_len)
            if length:
                self._sync_drafter(request)
            last = self._kv_cache.free(handle, length, has_state=length == request.computed_len)
            if last and self._disk_cache:
                self._disk_cache.save(last, overwrite=request.had_spoilt_prefix)
        self._trim()

    def discard(self, failed: list[Request]) -> None:
        """Takes back the KV cache of requests that failed, and evicts what no logits vouch for.

        One NaN spoils the earlier rows of its step too, because attention hides later positions by
        a weight of zero, and those rows are cached before any logits show it. So a request that
        met a NaN in company with others' pages has its error cleared, and is tried again alone.
        """
        inserted = []
        for request in failed:
            self._stop_loading(request)
            request.stop_drafting()
            if handle := self._running.pop(request, None):
                self._kv_cache.free(handle, 0, has_state=False)
                if not request.stats.generated_tokens:
                    inserted += handle.inserted
                if handle.has_shared and isinstance(request.error, NonFiniteLogitsError):
                    request.retry_without_cache()
        for node in inserted:
            self._evict_branch(node)
        self._trim()

    def settle_retries(self) -> None:
        """Evicts the prefix of each request that failed with the cache and has passed without."""
        for request in list(self._running):
            if request.retry_position is not None and request.next_output > request.retry_position:
                request.retry_position = None
                request.had_spoilt_prefix = True
                if nodes := self._kv_cache.tree.match(request.reusable_tokens).nodes:
                    self._evict_branch(nodes[0])

    def _extend_or_preempt(self, running: list[Request]) -> None:
        """Gives each running request a place for its newest token, at the last one's cost."""
        for request in running:
            sequence = request.sequence
            while request in self._running:
                if self._kv_cache.extend(sequence, len(sequence.tokens)):
                    break
                if self._loading:
                    self._stop_loading(next(reversed(self._loading)))
                else:
                    self._preempt(next(r for r in reversed(running) if r in self._running))

    def _preempt(self, request: Request) -> None:
        """It goes on later, from what the prefix cache still has, to the same bits."""
        self.release(request)
        self.preemptions += 1

    def _make_way_for(self, request: Request) -> bool:
        """Preempts a request whose group has more running than this one's, if there is one."""
        last = max((*self._running, *self._loading), key=lambda other: other.rank, default=request)
        if last.rank <= request.rank:
            return False
        self._preempt(last)
        return True

    def _advance_loads(self, loading: list[Request]) -> None:
        for request in loading:
            try:
                if self._loading[request].advance():
                    self._stop_loading(request)
                    self._allocate(request)
            except Exception as error:
                request.fail(error)

    def _admit_waiting(self, requests: list[Request]) -> None:
        refused: list[Request] = []
        for request in requests:
            if request in self._running or request in self._loading or request.error:
                continue
            is_full = len(self._running) + len(self._loading) >= self._max_running
            if is_full and not self._make_way_for(request):
                return
            if len(refused) == MAX_REFUSALS:
                return
            if refused and refused[0].times_overtaken >= MAX_OVERTAKES:
                return
            try:
                if self._follows_another(request):
                    continue
                if self._start(request) or (self._make_way_for(request) and self._start(request)):
                    for older in refused:
                        older.times_overtaken += 1
                else:
                    refused.append(request)
            except Exception as error:
                request.fail(error)

    def _start(self, request: Request) -> bool:
        """Starts it loading or running, and returns False if there is no room for it yet."""
        tokens = request.reusable_tokens
        match = self._kv_cache.match(tokens)
        promised_pages = sum(
            load.missing_pages(waiter.sequence) for waiter, load in self._loading.items()
        )
        if not self._kv_cache.has_room(request.sequence, match, promised_pages, len(self._loading)):
            return False
        if self._disk_cache and match.cached_len < token_count(tokens):
            load = self._disk_cache.load(tokens, match)
            if not load.advance(QUICK_LOOKUP_SECONDS):
                self._loading[request] = load
                return True
            load.close()
        return self._allocate(request)

    def _allocate(self, request: Request) -> bool:
        sequence = request.sequence
        match = self._kv_cache.match(request.reusable_tokens)
        if not self._kv_cache.has_room(sequence, match):
            return False
        self._running[request] = self._kv_cache.allocate(sequence, match)
        request.resume_at(match.cached_len)
        if self._kv_cache.slots and self._is_cached(request):
            branch_points = set(request.branch_points)
            request.checkpoint_positions = branch_points or _turn_branch_points(request)
            for position in branch_points:  # Each keystroke would otherwise age them.
                self._kv_cache.refresh_checkpoint(self._running[request], position)
            # Where it parts from an earlier prompt, a third is likely to part too.
            if match.matched_len > match.cached_len + PAGE_TOKENS:
                request.checkpoint_positions.add(_turn_start(request, match.matched_len))
        return True

    def _follows_another(self, request: Request) -> bool:
        """Returns whether another request is bringing in so much of its prompt that it waits."""
        if not self._is_cached(request):
            return False
        tokens = request.reusable_tokens
        for leader in (*self._running, *self._loading):
            if leader.computed_len >= leader.sequence.prompt_length or leader.bypasses_cache:
                continue
            shared = common_length(tokens, leader.sequence.tokens.tobytes())
            if shared <= leader.computed_len:
                continue
            if shared >= self._kv_cache.match(tokens).cached_len + PAGE_TOKENS:
                if self._kv_cache.slots:
                    leader.checkpoint_positions.add(shared)
                return True
        return False

    def _evict_branch(self, node: RadixNode) -> None:
        """Evicts a node with all below it. The requests that use it compute their prefix again."""
        if node not in self._kv_cache.tree.nodes:
            return
        for request in list(self._loading):
            self._stop_loading(request)
        for request, handle in list(self._running.items()):
            if node in handle.nodes:
                del self._running[request]
                self._kv_cache.free(handle, 0, has_state=False)
        self._kv_cache.evict_branch(node)

    def _trim(self) -> None:
        """A queued save needs its pages, and trims the cache itself when it has ended."""
        if not (self._disk_cache and self._disk_cache.has_saves):
            self._kv_cache.trim()

    def _stop_loading(self, request: Request) -> None:
        if load := self._loading.pop(request, None):
            load.close()

    def _is_cached(self, request: Request) -> bool:
        return self._kv_cache.is_enabled and not request.bypasses_cache

    def _sync_drafter(self, request: Request) -> None:
        """A page holds the draft model's keys and values too, so they must be whole to cache it."""
        if self._speculator:
            self._speculator.sync_drafter(request)


def _turn_branch_points(request: Request) -> set[int]:
    """Returns where the conversation's next turn will part from it: at the reply's header."""
    reply_start = _turn_start(request, request.sequence.prompt_length - 1)
    if request.controller.max_tokens:
        return {reply_start}
    # It only warms the cache, so its last message may be a mere placeholder.
    return {reply_start, _last_message_start(request, reply_start)}


def _turn_start(request: Request, position: int) -> int:
    """Returns the nearest position at or before this one that directly follows a turn's token.

    The text after such a token may be rendered or tokenised otherwise in the next prompt.
    """
    tokens = request.sequence.tokens
    for candidate in range(position, max(0, position - TURN_HEADER_TOKENS), -1):
        if tokens[candidate - 1] in request.turn_tokens:
            return candidate
    return position


def _last_message_start(request: Request, reply_start: int) -> int:
    """Returns the position after the turn token that opens the message before the reply."""
    tokens = request.sequence.tokens
    boundaries = (p for p in range(reply_start - 1, 0, -1) if tokens[p - 1] in request.turn_tokens)
    next(boundaries, None)  # This token closes the message.
    return next(boundaries, reply_start)
