"""A stand-in for the engine's program that says what it is told to."""

import time
from types import SimpleNamespace

from lucebox.engine import NONE, SampledToken

THINKING_CLOSERS = (b"</think>", b"<channel|>")


class ScriptedProgram:
    """Keeps to each row's mask and forced token, and verifies drafts, as the engine does."""

    def __init__(self, model):
        program = model.program
        self.limits = program.limits
        self.graph = program.graph
        self.weights = program.weights
        self.unit_bytes = program.unit_bytes
        self.expert_stats = program.expert_stats
        self.close = program.close
        self.tokenizer = model.tokenizer
        self.sequences = {}  # for each, what was left of its script at each position
        self.says("")

    def says(self, text, *, wants_to_close=False, delay=0, error=None):
        """After a forced close, it goes on from behind its own closing marker.

        `wants_to_close` ranks that marker high enough for a soft close. A step takes `delay`.
        """
        self.script = self.tokenizer.encode(text) if isinstance(text, str) else text
        self.wants_to_close = wants_to_close
        self.delay = delay
        self.error = error

    def script_for(self, sequence):
        return self.script

    @property
    def last(self):
        return next(reversed(self.sequences))

    @property
    def prompt_tokens(self):
        return self.last.tokens[: self.last.prompt_length].tolist()

    @property
    def prompt(self):
        return b"".join(map(self.tokenizer.token_bytes, self.prompt_tokens)).decode()

    def submit(self, rows, sequences, pass_index=0, inputs=None):
        return SimpleNamespace(wait_in_place=lambda: self.step(rows, sequences))

    def step(self, rows, sequences):
        time.sleep(self.delay)
        if self.error:
            raise self.error
        self._masks = [sequence.mask for sequence in sequences]
        self._output_rows = [index for index, row in enumerate(rows) if row.output]
        self._left_after = {}  # by row
        self._outputs = [self._sample(rows, sequences, index) for index in self._output_rows]
        return self._outputs

    def resample(self, rows, sequences, index):
        sampled = self._sample(rows, sequences, index, sequences[rows[index].sequence].mask)
        # This may have used more or less of the script, which the drafts below it go on from.
        for output, later in enumerate(self._output_rows):
            if later > index and rows[later].draft and rows[later].sequence == rows[index].sequence:
                self._outputs[output] = self._sample(rows, sequences, later)
        return sampled

    def commit(self, rows, sequences, last):
        row = rows[last]
        self.sequences[sequences[row.sequence]][row.position] = self._left_after[last]

    def copy(self, *_):
        """The prefix cache runs, over pages that hold nothing."""

    def _sample(self, rows, sequences, index, mask=...):
        row = rows[index]
        sequence = sequences[row.sequence]
        lefts = self.sequences.setdefault(sequence, {})
        if row.draft:
            left = self._left_after[row.parent]
        elif row.position - 1 in lefts:
            left = lefts[row.position - 1]
        else:
            left = self.script_for(sequence)
        sampled, left = self._next(row, left, self._masks[row.sequence] if mask is ... else mask)
        self._left_after[index] = left
        if not row.draft:
            lefts[row.position] = left
            lefts.pop(row.position - 2, None)
        return sampled

    def _next(self, row, left, mask):
        """Returns a token, and what is left of the script after it."""
        if row.forced != NONE and (not row.forced_rank or self.wants_to_close):
            if self.tokenizer.token_bytes(row.forced) in THINKING_CLOSERS and row.forced in left:
                left = left[left.index(row.forced) + 1 :]
            return SampledToken(row.forced, was_forced=bool(row.forced_rank)), left
        allowed = int.from_bytes(mask, "little") if mask else -1
        for index, token in enumerate(left):
            if allowed >> token & 1:
                return SampledToken(token), left[index + 1 :]
        fallbacks = (max(self.tokenizer.stop_tokens), ord("."), *range(self.tokenizer.size))
        return SampledToken(next(token for token in fallbacks if allowed >> token & 1)), []
