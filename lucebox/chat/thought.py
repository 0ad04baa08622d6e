"""Calls in a thinking block are drafts, and part of its text, unless no reply follows."""

from collections.abc import Iterable

from lucebox.chat.conversation import ToolCall
from lucebox.chat.detokenizer import unescape
from lucebox.chat.markers import Trimmer
from lucebox.chat.output_form import OutputForm
from lucebox.chat.tools.scanner import Markup, Piece


class Thought:
    """Each method returns the reasoning that can now be sent."""

    def __init__(self, form: OutputForm) -> None:
        self.calls: list[ToolCall] = []  # Only the last run of calls can be the decision.
        self.ends_in_calls = False
        self._scanner = None if form.constrained else form.scanner()
        self._edges = Trimmer("\n", start=True, end=True)
        self._tail = ""  # This is left out if the calls count: their text, and blanks before it.

    def feed(self, text: str) -> str:
        return self._read(self._scanner.feed(text)) if self._scanner else self._emit(text)

    def close(self, *, cut_short: bool) -> str:
        text = self._read(self._scanner.flush(cut_short=cut_short)) if self._scanner else ""
        return text if self.ends_in_calls else text + self._release()

    def reject_calls(self) -> str:
        self.calls = []
        return self._release()

    def _read(self, pieces: Iterable[Piece]) -> str:
        text = ""
        for piece in pieces:
            if isinstance(piece, Markup):
                self._tail += piece.text
                if piece.calls:
                    self.calls = [*(self.calls if self.ends_in_calls else ()), *piece.calls]
                    self.ends_in_calls = True
            elif isinstance(piece, str):
                if visible := piece.rstrip():
                    text += self._release() + self._emit(visible)
                self._tail += piece[len(visible) :]
        return text

    def _release(self) -> str:
        tail = self._tail
        self._tail = ""
        self.ends_in_calls = False
        return self._emit(tail)

    def _emit(self, text: str) -> str:
        return self._edges.feed(unescape(text))


def read_thought(form: OutputForm, reasoning: str) -> Thought:
    thought = Thought(form)
    thought.feed(reasoning)
    thought.close(cut_short=False)
    return thought
