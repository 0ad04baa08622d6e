"""Cleans the text of a reply that is no part of a call, and ends it at a stop string."""

from lucebox.chat.detokenizer import unescape
from lucebox.chat.markers import MarkerFinder, Trimmer, starts_with
from lucebox.chat.output_form import OutputForm
from lucebox.chat.quotation import Quotation
from lucebox.chat.thinking import ThinkingMarkers, framing_of


class Prose:
    """Each method returns the text that can now be sent."""

    def __init__(self, form: OutputForm) -> None:
        self.stop_string: str | None = None
        self.follows_thinking = form.follows_thinking
        self._is_after_call = False
        self._blanks = Trimmer(start=False, end=form.call_format is not None)
        markers = None if form.constrained else form.markers
        self._stray_markers = _StrayMarkerFilter(markers) if markers else None
        self._headers = _Replacer(dict(framing_of(markers).in_broken_calls if form.tools else ()))
        is_verbatim = form.constrained and not form.call_format
        reply_tags = form.markers.reply_tags if form.markers and not is_verbatim else ()
        self._reply_tags = _ReplyTagFilter(*reply_tags) if reply_tags else None
        self._start = Trimmer("\n", start=not is_verbatim, end=False)
        self._stop_strings = MarkerFinder(form.stop)

    def feed(self, text: str) -> str:
        if self._is_after_call:
            text = text.lstrip()
            self._is_after_call = not text
        return self._clean(self._blanks.feed(text), is_last=False)

    def release(self) -> str:
        """Returns what was held back in case it began a marker or a stop string."""
        return self._clean("", is_last=True)

    def note_call(self) -> None:
        """The blanks after a call are dropped, and so are those before it if no text follows."""
        self._is_after_call = True

    def flush(self) -> str:
        return self._clean("" if self._is_after_call else self._blanks.flush(), is_last=True)

    def _clean(self, text: str, *, is_last: bool) -> str:
        if self.stop_string:
            return ""
        reply_tags = self._reply_tags if self.follows_thinking else None
        for stage in (self._headers, self._stray_markers, reply_tags):
            if stage:
                text = stage.feed(text)
                if is_last:
                    text += stage.flush()
        if self.follows_thinking:
            text = self._start.feed(text)
        text, self.stop_string, _ = self._stop_strings.feed(unescape(text))
        return text + self._stop_strings.flush() if is_last else text


class _Replacer:
    def __init__(self, replacements: dict[str, str]) -> None:
        self._replacements = replacements
        self._finder = MarkerFinder(replacements)

    def feed(self, text: str) -> str:
        replaced = ""
        while text:
            before, found, text = self._finder.feed(text)
            replaced += before + (self._replacements[found] if found else "")
        return replaced

    def flush(self) -> str:
        return self._finder.flush()


class _ReplyTagFilter:
    """Drops the two tags that a whole reply stands between. Those inside it are its own text."""

    def __init__(self, opener: str, closer: str) -> None:
        self._opener = opener
        self._closers = MarkerFinder([closer])
        self._has_opener: bool | None = None
        self._start = ""  # This text may yet turn out to be the opener.
        self._end = ""  # A closer and the blanks after it wait for more text.

    def feed(self, text: str) -> str:
        if self._has_opener is None:
            self._start += text
            self._has_opener = starts_with(self._start.lstrip(), self._opener)
            if self._has_opener is None:
                return ""
            text = self._start.partition(self._opener)[2] if self._has_opener else self._start
            self._start = ""
        if not self._has_opener:
            return text
        kept = ""
        while text:
            before, closer, text = self._closers.feed(text)
            if self._end and not before.strip() and not closer:
                self._end += before
            else:
                kept += self._end + before
                self._end = closer or ""
        return kept

    def flush(self) -> str:
        rest = self._closers.flush()
        held = self._start + (self._end + rest if rest else "")
        self._start = ""
        self._end = ""
        return held


class _StrayMarkerFilter:
    """Drops thinking markers from a reply, except where it quotes them."""

    def __init__(self, markers: ThinkingMarkers) -> None:
        self._markers = markers
        self._finder = MarkerFinder([markers.opener, markers.closer])
        self._quotation = Quotation()
        self._after_opener: str | None = None  # This text may yet turn out to be the label.

    def feed(self, text: str) -> str:
        kept = ""
        while text:
            if self._after_opener is not None:
                self._after_opener += text
                unlabelled = self._markers.without_label(self._after_opener)
                if unlabelled is None:
                    break
                self._after_opener = None
                text = unlabelled
            before, marker, text = self._finder.feed(text)
            self._quotation.feed(before)
            kept += before
            if marker and self._quotation.state:
                self._quotation.feed(marker)
                kept += marker
            elif marker == self._markers.opener:
                self._after_opener = ""
        return kept

    def flush(self) -> str:
        held = self._after_opener or self._finder.flush()
        self._after_opener = None
        return held
