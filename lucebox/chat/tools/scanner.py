"""Takes the tool calls out of a stream of text, in any syntax."""

from contextlib import suppress

from lucebox.chat.conversation import ToolCall
from lucebox.chat.markers import Finder, Trimmer
from lucebox.chat.tools.call_format import ToolCallFormat, Tools
from lucebox.chat.tools.values import to_json

# Each try at a call reads all of it again, and a model that loops can ask for millions.
MAX_RETRIES = 1000


class CallScanner:
    """Text passes through as it comes. A call is held until it is complete, then collected."""

    def __init__(self, call_format: ToolCallFormat, tools: Tools) -> None:
        self._syntax = call_format
        self._tools = tools
        self._openers = Finder([call_format.opener])
        # Some models close a call with a second opener, or open it twice.
        self._ends = Finder([call_format.closer, call_format.opener])
        self._blanks = Trimmer(start=False, end=True)  # those around a call are scaffolding
        self._opened_by: str | None = ""  # a reply may start with the body of a call
        self._body = ""
        self._is_call = False  # whether the body starts as a call does
        self._after_call = False
        self._retries = 0
        self.calls: list[ToolCall] = []
        self.was_cut = False  # the text ended inside a call

    def feed(self, text: str) -> str:
        passed = ""
        while text:
            if self._opened_by is None:
                before, opener, text = self._openers.feed(text)
                passed += self._pass(before)
                self._opened_by = opener
            else:
                prose, text = self._collect(text) if self._is_call else self._examine(text)
                passed += self._pass(prose)
        return passed

    def flush(self, *, cut_short: bool) -> str:
        """Ends the text. A broken call comes back as text, unless a limit broke it."""
        passed = ""
        while self._opened_by is not None:
            body, opened_by, is_call = (
                self._body + self._ends.flush(),
                self._opened_by,
                self._is_call,
            )
            self._open(None)
            if is_call and not (cut_short and self._syntax.needs_closer) and self._accept(body):
                break
            # The call may have gone wrong long ago, with good text or calls after it.
            broken, end, rest = self._ends.feed(body)
            broken += self._ends.flush()
            if cut_short and opened_by and end != self._syntax.closer:
                self.was_cut = bool(body.strip())
                break
            passed += self._pass(broken)
            passed += self.feed(end + rest if end == self._syntax.opener else rest)
        passed += self._pass(self._openers.flush())
        return passed if self._after_call or self.was_cut else passed + self._blanks.flush()

    def _examine(self, text: str) -> tuple[str, str]:
        """Decides whether an opener starts a call. Returns prose, and text still to scan."""
        self._body += text
        body, opened_by, opener = self._body, self._opened_by or "", self._syntax.opener
        start = body.lstrip()
        if start.startswith(opener):
            self._open(opener)
            return "", start.removeprefix(opener)
        call_format = self._syntax
        verdict = (
            call_format.is_body(start)
            if opened_by
            else call_format.is_bare_call(start, self._tools)
        )
        if verdict:
            self._body, self._is_call = "", True
            return "", body
        if verdict is None or opener.startswith(start):
            return "", ""
        self._open(None)
        return "" if self._after_call else opened_by, body

    def _collect(self, text: str) -> tuple[str, str]:
        """Returns a call that was given up, as prose, and text still to scan."""
        before, end, rest = self._ends.feed(text)
        self._body += before
        if not end:
            return "", rest
        broken = "" if self._accept(self._body) else self._body
        if broken and self._retries < MAX_RETRIES:
            self._retries += 1
            self._body += end  # it may stand inside a value
            return "", rest
        self._open(end if end == self._syntax.opener else None)
        return broken, rest

    def _accept(self, body: str) -> bool:
        with suppress(ValueError, RecursionError):
            if calls := self._syntax.parse(body.lstrip(), self._tools):
                self.calls += calls
                self._after_call = True
                return True
        return False

    def _open(self, opener: str | None) -> None:
        self._opened_by, self._body, self._is_call = opener, "", False

    def _pass(self, text: str) -> str:
        if self._after_call:
            text = text.lstrip()
            self._after_call = not text
        return self._blanks.feed(text)


def deduplicate(calls: list[ToolCall], *, collapse_bursts: bool) -> list[ToolCall]:
    """Drops exact duplicates and, if asked, all but the last of a run of calls to one function."""
    unique: dict[tuple[str, str], ToolCall] = {}
    for call in calls:
        unique.setdefault((call.name, to_json(sorted(call.arguments.items()))), call)
    calls = list(unique.values())
    if not collapse_bursts:
        return calls
    following = [call.name for call in calls[1:]] + [None]
    return [call for call, name in zip(calls, following, strict=False) if call.name != name]
