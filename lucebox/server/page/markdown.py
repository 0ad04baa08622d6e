"""Parses a reply into a tree, from which the page builds elements. No HTML is ever made."""

import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, NotRequired

from pydantic import BaseModel, Field, NonNegativeInt
from typing_extensions import TypedDict

from lucebox.errors import RequestError
from lucebox.timeshare import cooperate

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock
    from markdown_it.rules_inline import StateInline
    from markdown_it.token import Token

MAX_CHARACTERS = 1 << 18
MAX_DEPTH = 40  # The library silently drops what lies deeper than 100 levels.
MAX_TOKENS = 100_000  # A short table can stand for very many empty cells.
MAX_STEPS = 500_000  # Some texts make the parser read their lines again and again.
MAX_COLUMNS = 1000  # The library makes a row's cells in one step, which nothing can interrupt.
MAX_URL_LENGTH = 8192  # It also escapes a URL in one step.
MAX_URL_CHARACTERS = 1 << 20  # This is their sum, since each use of a reference repeats its URL.

SAFE_URL = re.compile(r"https?://|mailto:", re.IGNORECASE)
CELL_BREAK = re.compile(r"<br ?/?>")  # A table's cell has no other way to start a line.
# A URL in running text may hold a pair of brackets, and leaves out the sentence's punctuation.
BARE_URL = re.compile(r"(\bhttps?://(?:[\w#$%&+\-/=@~.,:;!?]|\(\w*\))*(?:[\w/=]|\(\w*\)))", re.A)
# As in Pandoc, a dollar sign beside a space or a digit is money. Nor is "\[1\]" a formula.
FORMULA = re.compile(
    r"""
      \\\( (?: (?!\\\() [^`] )+? \\\)
    | \\\[ (?!\w+\\\]) (?: (?!\\\[) [^`] )+? \\\]
    | \$\$ [^$`]+ \$\$
    | (?<![\w$]) \$ (?![\s*]) [^$`\n]+ (?<![\s*]) \$ (?!\w)
    """,
    re.VERBOSE,
)


class MarkdownRequest(BaseModel):
    text: str = Field(max_length=MAX_CHARACTERS)


class Node(TypedDict):
    tag: str
    children: list[Any]  # Each is a text or a node.
    href: NotRequired[str]
    start: NotRequired[NonNegativeInt]  # a list's first number
    align: NotRequired[str]
    info: NotRequired[str]  # what follows a code block's opening fence
    unfinished: NotRequired[bool]  # The closing fence has not come.


class Block(TypedDict):
    """With the line that a block starts on, the page can send only the end of a growing reply."""

    line: NonNegativeInt
    node: Node


class ParsedMarkdown(TypedDict):
    blocks: list[Block]


def parse_markdown(text: str) -> ParsedMarkdown:
    tokens = _parser().parse(text)
    lines = [token.map[0] for token in tokens if token.level == 0 and token.map]
    nodes = _TreeBuilder().build(tokens)
    return {"blocks": [Block(line=n, node=node) for n, node in zip(lines, nodes, strict=True)]}


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # The daemon's start does not pay for this import.

    class Parser(MarkdownIt):
        def validateLink(self, url: str) -> bool:
            return bool(SAFE_URL.match(url))

        def normalizeLink(self, url: str) -> str:
            return super().normalizeLink(url) if len(url) <= MAX_URL_LENGTH else ""

    parser = Parser("js-default")  # It has tables and strikethrough, and takes HTML for text.
    # As the first rule, this is tried at each step, and at each line that might end a block.
    ended_blocks = ["paragraph", "reference", "blockquote", "list"]
    parser.block.ruler.before("table", "limits", _check_line, {"alt": ended_blocks})
    parser.inline.ruler.before("text", "limits", _check_limits)
    parser.inline.ruler.before("escape", "formula", _keep_formula)
    parser.parse("The rules are *compiled* at their first use, which two threads must not share.")
    return parser


def _keep_formula(state: "StateInline", is_probing: bool) -> bool:
    """Takes TeX for plain text, since Markdown would drop its backslashes and asterisks."""
    formula = FORMULA.match(state.src, state.pos, state.posMax)
    if not formula:
        return False
    if not is_probing:
        state.pending += formula[0]
    state.pos = formula.end()
    return True


def _check_line(state: "StateBlock", line: int, *_: object) -> bool:
    if state.src.count("|", state.bMarks[line], state.eMarks[line]) > MAX_COLUMNS:
        raise _too_complex_error()
    return _check_limits(state)


def _check_limits(state: "StateBlock | StateInline", *_: object) -> bool:
    """This is a rule of the parser that never matches."""
    cooperate()
    steps = state.env.get("steps", 0) + 1
    state.env["steps"] = steps
    if steps > MAX_STEPS or state.level > MAX_DEPTH or len(state.tokens) > MAX_TOKENS:
        raise _too_complex_error()
    return False


def _too_complex_error() -> RequestError:
    return RequestError("text: it has too many parts, or they are nested too deeply", "text")


class _TreeBuilder:
    def __init__(self) -> None:
        self._open: list[Node] = [Node(tag="", children=[])]
        self._token_count = 0
        self._url_characters = 0

    def build(self, tokens: "list[Token]") -> list[Node]:
        for token in tokens:
            self._add(token)
        return self._open[0]["children"]

    def _add(self, token: "Token") -> None:
        cooperate()
        self._token_count += 1
        self._url_characters += len(_url_of(token))
        if (
            len(self._open) > MAX_DEPTH
            or self._token_count > MAX_TOKENS
            or self._url_characters > MAX_URL_CHARACTERS
        ):
            raise _too_complex_error()

        siblings = self._open[-1]["children"]
        if token.type == "inline":
            self.build(token.children or [])
        elif token.nesting > 0:
            node = _container(token)
            siblings.append(node)
            self._open.append(node)
        elif token.nesting < 0:
            self._open.pop()
        else:
            if token.type == "text" and any(node["tag"] in ("th", "td") for node in self._open):
                token.content = CELL_BREAK.sub("\n", token.content)
            siblings += _leaves(token, is_in_link=any("href" in node for node in self._open))


def _url_of(token: "Token") -> str:
    return str(token.attrs.get("href") or token.attrs.get("src") or "")


def _container(token: "Token") -> Node:
    node = Node(tag=token.tag, children=[])
    if url := _url_of(token):
        node["href"] = url
    if "start" in token.attrs:
        node["start"] = int(token.attrs["start"])
    if "style" in token.attrs:
        node["align"] = str(token.attrs["style"]).removeprefix("text-align:")
    return node


def _leaves(token: "Token", is_in_link: bool) -> Iterator[Node | str]:
    match token.type:
        case "fence" | "code_block":
            yield _code_block(token)
        case "code_inline":
            yield Node(tag="code", children=[token.content])
        case "hr":
            yield Node(tag="hr", children=[])
        case "softbreak" | "hardbreak":
            yield "\n"
        case "image":  # To fetch it would tell its host what the model wrote, so it is a link.
            url = _url_of(token)
            label = token.content or url
            yield Node(tag="a", href=url, children=[label]) if url and not is_in_link else label
        case _ if is_in_link:
            yield token.content
        case _:
            yield from _with_links(token.content)


def _code_block(token: "Token") -> Node:
    assert token.map
    code = token.content.removesuffix("\n")
    code_lines = code.count("\n") + 1 if token.content else 0
    first_line, end_line = token.map
    unfinished = token.type == "fence" and end_line - first_line == code_lines + 1
    return Node(tag="pre", info=token.info.strip(), unfinished=unfinished, children=[code])


def _with_links(text: str) -> Iterator[Node | str]:
    for index, piece in enumerate(BARE_URL.split(text)):
        if index % 2:
            yield Node(tag="a", href=piece, children=[piece])
        elif piece:
            yield piece
