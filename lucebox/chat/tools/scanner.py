"""Takes the tool calls out of a stream of text, in any call format."""

from contextlib import suppress
from enum import Enum, auto

from lucebox.chat.conversation import ToolCall
from lucebox.chat.markers import MarkerFinder, Trimmer
from lucebox.chat.tools.call_format import ToolCallFormat, Tools
from lucebox.chat.tools.values import to_json

# Each attempt to parse a call reads all of it again, and a model that loops can cause millions.
MAX_RETRIES = 1000


class _State(Enum):
    TEXT = auto()
    MAYBE_CALL = auto()  # An opener or the stream's start came, and too little after it to tell.
    CALL = auto()


class CallScanner:
    """Text passes through as it comes. A call is held until it is complete, then collected."""

    def __init__(self, call_format: ToolCallFormat, tools: Tools) -> None:
        self._format = call_format
        self._tools = tools
        self._opener_finder = MarkerFinder([call_format.opener])
        # Some models close a call with a second opener, or open it twice.
        self._end_finder = MarkerFinder([call_format.closer, call_format.opener])
        self._trimmer = Trimmer(start=False, end=True)  # Whitespace around a call is dropped.
        self._state = _State.MAYBE_CALL  # A reply may start with the body of a call.
        self._has_opener = False
        self._body = ""
        self._is_after_call = False  # Only whitespace has come since the last call.
        self._retries = 0
        self.calls: list[ToolCall] = []
        self.was_cut = False  # A length limit ended the text inside a call.

    def feed(self, text: str) -> str:
        """Returns the text that is now known to be no part of a call."""
        output = ""
        while text:
            match self._state:
                case _State.TEXT:
                    prose, text = self._scan_text(text)
                case _State.MAYBE_CALL:
                    prose, text = self._scan_start(text)
                case _State.CALL:
                    prose, text = self._scan_call(text)
            output += self._emit(prose)
        return output

    def flush(self, *, cut_short: bool) -> str:
        """Ends the stream. A broken call comes back as text, unless a length limit broke it."""
        output = ""
        may_lack_closer = not (cut_short and self._format.needs_closer)
        while self._state is not _State.TEXT:
            body = self._body + self._end_finder.flush()
            was_call = self._state is _State.CALL
            had_opener = self._has_opener
            self._return_to_text()
            if was_call and may_lack_closer and self._try_parse(body):
                break
            # The call may have gone wrong long ago, with good text or calls after it.
            broken, end, rest = self._end_finder.feed(body)
            broken += self._end_finder.flush()
            if cut_short and had_opener and end != self._format.closer:
                self.was_cut = bool(body.strip())
                break
            output += self._emit(broken)
            if end == self._format.opener:
                self._open_call()
            output += self.feed(rest)
        output += self._emit(self._opener_finder.flush())
        if self._is_after_call or self.was_cut:
            return output
        return output + self._trimmer.flush()

    def _scan_text(self, text: str) -> tuple[str, str]:
        """Looks for an opener. Each `_scan` method returns prose, and the text still to scan."""
        prose, opener, rest = self._opener_finder.feed(text)
        if opener:
            self._open_call()
        return prose, rest

    def _scan_start(self, text: str) -> tuple[str, str]:
        """Decides whether a call begins here."""
        self._body += text
        body = self._body
        start = body.lstrip()
        opener = self._format.opener
        if start.startswith(opener):
            self._open_call()
            return "", start.removeprefix(opener)
        if self._has_opener:
            is_call = self._format.starts_body(start)
        else:
            is_call = self._format.starts_call_without_opener(start, self._tools)
        if is_call:
            self._state = _State.CALL
            self._body = ""
            return "", body
        if is_call is None or opener.startswith(start):
            return "", ""
        # An opener right after a call was meant as its closer. Any other is part of the prose.
        prose = opener if self._has_opener and not self._is_after_call else ""
        self._return_to_text()
        return prose, body

    def _scan_call(self, text: str) -> tuple[str, str]:
        """Collects a call's body up to its end. A call that is given up becomes prose."""
        before, end, rest = self._end_finder.feed(text)
        self._body += before
        if not end:
            return "", rest
        broken = "" if self._try_parse(self._body) else self._body
        if broken and self._retries < MAX_RETRIES:
            self._retries += 1
            self._body += end  # The marker may stand inside a value.
            return "", rest
        if end == self._format.opener:
            self._open_call()
        else:
            self._return_to_text()
        return broken, rest

    def _try_parse(self, body: str) -> bool:
        with suppress(ValueError, RecursionError):
            if calls := self._format.parse(body.lstrip(), self._tools):
                self.calls += calls
                self._is_after_call = True
                return True
        return False

    def _open_call(self) -> None:
        self._state = _State.MAYBE_CALL
        self._has_opener = True
        self._body = ""

    def _return_to_text(self) -> None:
        self._state = _State.TEXT
        self._has_opener = False
        self._body = ""

    def _emit(self, prose: str) -> str:
        if self._is_after_call:
            prose = prose.lstrip()
            self._is_after_call = not prose
        return self._trimmer.feed(prose)


def deduplicate(calls: list[ToolCall], *, collapse_bursts: bool) -> list[ToolCall]:
    """Drops exact duplicates and, if asked, all but the last of a run of calls to one tool."""
    unique: dict[tuple[str, str], ToolCall] = {}
    for call in calls:
        unique.setdefault((call.name, to_json(sorted(call.arguments.items()))), call)
    kept: list[ToolCall] = []
    for call in unique.values():
        if collapse_bursts and kept and kept[-1].name == call.name:
            kept.pop()
        kept.append(call)
    return kept
