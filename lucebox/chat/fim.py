"""Builds the prompts that make a model fill in the middle (FIM) of a file.

    BOS  repository's name  extra files  file's name  PREFIX prefix SUFFIX suffix MIDDLE
         |             only from an editor         |  |  some models take the suffix first

Each part is tokenised alone, so a keystroke changes only the last tokens of the prefix.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from lucebox.chat.conversation import Decoding
from lucebox.chat.line_limits import LineLimits
from lucebox.chat.request import GenerationRequest
from lucebox.checkpoint import Tokenizer
from lucebox.checkpoint.fim_markers import FimMarkers
from lucebox.checkpoint.tokenizer import NO_LIMIT, take_tokens
from lucebox.checkpoint.windows import encode_in_windows
from lucebox.engine import PAGE_TOKENS
from lucebox.errors import RequestError
from lucebox.timeshare import cooperate

# Editors send no names for these two, so they are llama.cpp's, as is the separator.
REPOSITORY_NAME = "myproject"
FILE_NAME = "filename"
SNIPPET_SEPARATOR = "\n\n--- snippet ---\n\n"  # It stands in where no marker opens a file.

# These divide the context when a prompt must be cut. None depends on the request's token limit,
# so a request that only warms the cache is cut as those that follow it are.
REPLY_SHARE = 8
SUFFIX_SHARE = 4
CUT_STEPS = 8  # The start moves by this share at once, since each move costs a whole prefill.

UNSTABLE_TOKENS = 3  # A typed character may merge with this many tokens before it.
MAX_HEADING_TOKENS = 32  # A file's marker and name are looked for this far before its text.

NO_MARKERS = (
    "this model cannot fill in the middle: its vocabulary lacks markers such as <|fim_prefix|>. "
    "Serve a code model, such as Qwen2.5-Coder"
)


class ExtraFile(NamedTuple):
    name: str
    text: str


class EditorView(NamedTuple):
    """This is what an editor sees around its cursor, and in other files."""

    prefix: str
    line_start: str  # It follows the prefix, and ends at the cursor.
    suffix: str
    extra_files: Sequence[ExtraFile]  # The oldest comes first.


class FittedPrompt(NamedTuple):
    tokens: "array[int]"
    is_cut: bool


class FimBuilder:
    """Its prompts are refused if the vocabulary has no markers. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, context: int, most_counted: int) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._most_counted = most_counted
        self._bos = next(tokenizer.encode_lazily("", add_bos=True))

    def for_file(self, prefix: str, suffix: str) -> "array[int]":
        """Cuts nothing that could fit, so a prompt that is too long will be refused."""
        limit = self._most_counted
        parts = self._file(self._encode_prefix(prefix, limit), self._encode(suffix, limit))
        return _joined(self._bos, *parts)

    def for_editor(self, view: EditorView) -> FittedPrompt:
        """Cuts what does not fit: the suffix's end, then whole files, then the prefix's start."""
        markers = self._markers
        head = _joined(self._bos, self._heading(markers.repository, REPOSITORY_NAME))
        files = [self._extra_file(file) for file in view.extra_files]
        heading = self._heading(markers.file, FILE_NAME)
        prefix = self._encode_prefix(view.prefix) + self._encode(view.line_start)
        suffix = self._encode(view.suffix, self._context)

        frame = _joined(head, heading, *self._file([], []))
        room = max(0, self._context - self._context // REPLY_SHARE - len(frame) - 1)
        leading = sum(map(len, files)) + len(prefix)
        is_cut = leading + len(suffix) > room
        if is_cut:
            del suffix[room // SUFFIX_SHARE :]
            excess = _rounded_up(leading + len(suffix) - room, max(1, room // CUT_STEPS))
            files.reverse()
            while files and excess > 0:
                excess -= len(files.pop())
            files.reverse()
            if excess > 0:
                del prefix[: self._next_line(prefix, excess)]
        return FittedPrompt(_joined(head, *files, heading, *self._file(prefix, suffix)), is_cut)

    def as_middle(
        self, request: GenerationRequest, decoding: Decoding, line_limits: LineLimits
    ) -> GenerationRequest:
        """A file's text has no control tokens, so any of them ends a middle."""
        hidden = request.hidden_tokens | self._markers.tokens
        stop = request.stop_tokens if decoding.ignore_eos else request.stop_tokens | hidden
        return replace(request, hidden_tokens=hidden, stop_tokens=stop, line_limits=line_limits)

    @property
    def _markers(self) -> FimMarkers:
        if not self._tokenizer.fim_markers:
            raise RequestError(NO_MARKERS, code="infill_not_supported")
        return self._tokenizer.fim_markers

    @cached_property
    def _controls(self) -> frozenset[int]:
        """Some vocabularies, such as Qwen's, do not call their markers special."""
        return self._tokenizer.special_tokens | self._tokenizer.stop_tokens | self._markers.tokens

    def _file(self, prefix: Sequence[int], suffix: Sequence[int]) -> list[Sequence[int]]:
        markers = self._markers
        before = [[markers.prefix], prefix]
        after = [[markers.suffix], suffix]
        parts = after + before if markers.is_suffix_first else before + after
        return parts if markers.middle is None else [*parts, [markers.middle]]

    def _heading(self, marker: int | None, name: str) -> Sequence[int]:
        return [] if marker is None else _joined([marker], self._encode(f"{name}\n"))

    def _extra_file(self, file: ExtraFile) -> "array[int]":
        cooperate()
        heading = self._heading(self._markers.file, file.name) or self._encode(SNIPPET_SEPARATOR)
        return _joined(heading, self._encode(file.text))

    def _next_line(self, tokens: Sequence[int], position: int) -> int:
        """Returns the first line's start from `position` on, unless that line is very far away."""
        reach = self._context // (CUT_STEPS * CUT_STEPS)
        for start in range(position, min(position + reach, len(tokens))):
            if b"\n" in self._tokenizer.token_bytes(tokens[start - 1]):
                return start
        return position

    def _encode_prefix(self, text: str, limit: int = NO_LIMIT) -> "array[int]":
        """SentencePiece put its space before the prefix in training, and before no other part."""
        return self._encode(f" {text}" if text and self._tokenizer.prefixes_text else text, limit)

    def _encode(self, text: str, limit: int = NO_LIMIT) -> "array[int]":
        return take_tokens(encode_in_windows(self._encode_window, text), limit)

    def _encode_window(self, text: str) -> list[int]:
        """A client's text may become added tokens, such as runs of spaces, but no control token."""
        tokens = self._tokenizer.encode_fragment(text)
        if self._controls.isdisjoint(tokens):
            return tokens
        return self._tokenizer.encode_fragment(text, plain=True)


def branch_points(prompt: Sequence[int], markers: FimMarkers | None) -> tuple[int, ...]:
    """Returns where an editor's next prompts will part from this one.

    It reads the tokens, since some editors put the markers into a bare prompt themselves.
    """
    if not markers or markers.prefix not in prompt or markers.suffix not in prompt:
        return ()
    prefix_marker = prompt.index(markers.prefix)
    suffix_marker = prompt.index(markers.suffix)
    cursor = suffix_marker
    if suffix_marker < prefix_marker:
        cursor = len(prompt) - 1 if prompt[-1] == markers.middle else len(prompt)
    typing = max(prefix_marker + 1, cursor - UNSTABLE_TOKENS)
    # Only the extra files stay when the editor's window slides by a line, or it adds a file.
    start = min(prefix_marker, suffix_marker)
    heading = range(max(0, start - MAX_HEADING_TOKENS), start)
    moving = max((index for index in heading if prompt[index] == markers.file), default=start)
    deleting = max(moving, (typing - UNSTABLE_TOKENS) // PAGE_TOKENS * PAGE_TOKENS)
    return moving, deleting, typing


def _joined(*parts: Iterable[int]) -> "array[int]":
    return array("i", chain.from_iterable(parts))


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step
