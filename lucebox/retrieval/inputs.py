"""Tokenises a pooling model's texts, and refuses or cuts those that are too long."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from lucebox.checkpoint import Tokenizer
from lucebox.checkpoint.tokenizer import take_tokens
from lucebox.errors import RequestError
from lucebox.models.pooling import PoolingGraph
from lucebox.models.pooling.base import RerankPrompt
from lucebox.runtime.pooling_steps import PoolingInput
from lucebox.timeshare import cooperate

MAX_REQUEST_TOKENS = 1 << 20


class Limit(NamedTuple):
    """The most tokens of one input, with its special tokens, and what a longer one leads to."""

    tokens: int
    truncates: bool
    field: str  # This names the request's list of inputs.


class InputBuilder:
    """Several threads may call it at once."""

    def __init__(self, pooling_graph: PoolingGraph, tokenizer: Tokenizer) -> None:
        self._model = pooling_graph
        self._tokenizer = tokenizer
        self._before, self._after = tokenizer.frame
        if not self._after and pooling_graph.end_token in tokenizer.added_tokens:
            self._after = [tokenizer.added_tokens[pooling_graph.end_token]]

    def prompt(self, name: str | None) -> str:
        """Returns one of the prefixes that the model's files offer, or else its default one."""
        settings = self._model.settings
        if name and name not in settings.prompts:
            known = ", ".join(settings.prompts) or "none"
            raise RequestError(f"prompt_name: this model's prompts are: {known}", "prompt_name")
        return settings.prompts.get(name or settings.default_prompt_name or "") or ""

    def for_texts(self, texts: list[str], prompt: str, limit: Limit) -> list[PoolingInput]:
        inputs = _Inputs(limit, self._model.vocab_size)
        for text in texts:
            inputs.add_framed(self._before, self._encode(prompt + text, limit), self._after)
        return inputs.items

    def are_own_tokens(self, tokens: list[int]) -> bool:
        """Tells whether the ids have the special tokens that this model's tokenizer adds."""
        has_frame = bool(self._before or self._after)
        starts = tokens[: len(self._before)] == self._before
        return has_frame and starts and tokens[len(tokens) - len(self._after) :] == self._after

    def for_tokens(self, token_lists: list[list[int]], limit: Limit) -> list[PoolingInput]:
        inputs = _Inputs(limit, self._model.vocab_size)
        for tokens in token_lists:
            text = tokens[len(self._before) : len(tokens) - len(self._after)]
            inputs.add_framed(self._before, text, self._after)
        return inputs.items

    def for_pairs(
        self, query: str, documents: list[str], instruction: str | None, limit: Limit
    ) -> list[PoolingInput]:
        if prompt := self._model.rerank_prompt:
            instruction = instruction or self.prompt(None) or prompt.instruction
            question = prompt.question.format(instruction=instruction, query=query)
            return self._for_prompts(prompt, question, documents, limit)
        if instruction:
            raise RequestError("instruction: this cross-encoder takes none", "instruction")
        inputs = _Inputs(limit, self._model.vocab_size, is_of_pairs=True)
        frame = self._tokenizer.pair_frame
        n_special = len(frame.before) + len(frame.between) + len(frame.after)
        query_tokens = self._encode(self.prompt(None) + query, limit)
        for document in documents:
            tokens = self._encode(document, limit)
            room = inputs.room(n_special, len(query_tokens) + len(tokens))
            n_query, n_document = _longest_first(len(query_tokens), len(tokens), room)
            first = [*frame.before, *query_tokens[:n_query], *frame.between]
            second_start = len(first) if frame.has_second_type else None
            inputs.add([*first, *tokens[:n_document], *frame.after], second_start)
        return inputs.items

    def _for_prompts(
        self, prompt: RerankPrompt, question: str, documents: list[str], limit: Limit
    ) -> list[PoolingInput]:
        """A client's text is never read as special tokens, which could end the prompt's turn."""
        inputs = _Inputs(limit, self._model.vocab_size, is_of_pairs=True)
        before = self._tokenizer.encode(prompt.before)
        after = self._tokenizer.encode(prompt.after)
        question_tokens = self._encode(question, limit, plain=True)
        if len(before) + len(question_tokens) + len(after) > limit.tokens:
            message = f"the query leaves no room for a document within {limit.tokens} tokens"
            raise RequestError(message, "query", code="context_length_exceeded")
        for document in documents:
            inputs.add_framed(before, self._encode(question + document, limit, plain=True), after)
        return inputs.items

    def _encode(self, text: str, limit: Limit, *, plain: bool = False) -> Sequence[int]:
        """Stops some way past the limit."""
        cooperate()
        if self._model.settings.do_lower_case:
            text = text.lower()
        return take_tokens(self._tokenizer.encode_lazily(text, plain=plain), limit.tokens)


class _Inputs:
    """Gathers the inputs of one request, and holds them to the limits."""

    def __init__(self, limit: Limit, vocab_size: int, *, is_of_pairs: bool = False) -> None:
        self.items: list[PoolingInput] = []
        self._limit = limit
        self._vocab_size = vocab_size
        self._is_of_pairs = is_of_pairs
        self._total_tokens = 0

    def room(self, n_special: int, n_text: int) -> int:
        """Returns how many tokens of text the next input may have, or refuses it."""
        limit = self._limit
        room = limit.tokens - n_special
        if room < 1:
            message = f"a limit of {limit.tokens} tokens leaves no room for text"
            raise RequestError(message, "truncate_prompt_tokens")
        if n_text > room and not limit.truncates:
            name = f"{limit.field}.{len(self.items)}"
            if self._is_of_pairs:
                name = f"the query with {name}"
            raise RequestError(
                f"This model's maximum context length is {limit.tokens} tokens, but {name} takes "
                f'at least {n_special + n_text}. Split the text, or send "truncate": true to have '
                "it cut.",
                limit.field,
                code="context_length_exceeded",
            )
        return room

    def add_framed(self, before: list[int], text: Sequence[int], after: list[int]) -> None:
        room = self.room(len(before) + len(after), len(text))
        self.add([*before, *text[:room], *after])

    def add(self, tokens: list[int], second_start: int | None = None) -> None:
        cooperate()
        field = self._limit.field
        if not tokens:
            raise RequestError(f"{field}.{len(self.items)} is empty", field)
        if max(tokens) >= self._vocab_size:  # A tokenizer too may have more tokens than its model.
            message = f"{field}.{len(self.items)}: {max(tokens)} is not a token id of this model"
            raise RequestError(message, field)
        self._total_tokens += len(tokens)
        check_request_tokens(self._total_tokens, field)
        self.items.append(PoolingInput(array("i", tokens), second_start))


def check_request_tokens(count: int, field: str) -> None:
    if count > MAX_REQUEST_TOKENS:
        message = f"the request has more than {MAX_REQUEST_TOKENS} tokens: send it in parts"
        raise RequestError(message, field, status=413)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns the lengths to which transformers cuts a pair: the longer text gives way first."""
    shorter = min(first, second, room // 2)
    if first > second:
        return room - shorter, shorter
    return shorter, room - shorter
