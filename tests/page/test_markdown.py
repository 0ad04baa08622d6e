"""POST /page/markdown. The expected trees follow the CommonMark and GFM specifications."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lucebox.server.page import markdown
from lucebox.server.page.markdown import MAX_CHARACTERS, parse_markdown
from support.serving import check

PATH = "/page/markdown"
URL = "https://example.invalid/a"
PIECES = ["\n", "\n\n", "\r\n", "  ", "a", "- ", "1. ", "> ", "# ", "```", "~~~", "*", "|", "-|-"]


def sketch(node):
    if isinstance(node, str):
        return node
    values = [str(node[key]) for key in ("href", "start", "align", "info") if node.get(key)]
    mark = "…" if node.get("unfinished") else ""
    return f"<{' '.join([node['tag'], *values])}:{''.join(map(sketch, node['children']))}{mark}>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        ("# A\n*b* **c** ~~d~~ `e`\nf", "<h1:A><p:<em:b> <strong:c> <s:d> <code:e>\nf>"),
        ("3. a\n   - b\n\n---\n> c", "<ol 3:<li:<p:a><ul:<li:<p:b>>>>><hr:><blockquote:<p:c>>"),
        ("|a|\n|-:|\n|b\\||", "<table:<thead:<tr:<th right:a>>><tbody:<tr:<td right:b|>>>>"),
        ("|a<br>b `<br>`|\n|-|\n\n<br>", "<table:<thead:<tr:<th:a\nb <code:<br>>>>>><p:<br>>"),
        ('```py title="a"\n b\n```', '<pre py title="a": b>'),
        ("~~~\n```\n~~~", "<pre:```>"),
        ("````\n```\n````", "<pre:```>"),
        ("```\n```", "<pre:>"),
        ("```\n\n```", "<pre:>"),
        ("```c\na", "<pre c:a…>"),
        ("```", "<pre:…>"),
        ("    a", "<pre:a>"),
        ("<b>a</b> &amp; <!-- b -->", "<p:<b>a</b> & <!-- b -->>"),
        (f"[a]({URL}) <b@c.invalid>", f"<p:<a {URL}:a> <a mailto:b@c.invalid:b@c.invalid>>"),
        (f"({URL}_(b)), {URL}.", f"<p:(<a {URL}_(b):{URL}_(b)>), <a {URL}:{URL}>.>"),
        (f"![a]({URL}) [![b]({URL}2)]({URL})", f"<p:<a {URL}:a> <a {URL}:b>>"),
        (f"[{URL}][r]\n\n[r]: {URL}", f"<p:<a {URL}:{URL}>>"),
        ("a\ud83d", "<p:a\ufffd>"),
    ],
)
def test_a_text_becomes_a_tree(server, text, expected):
    response = server.http.post(PATH, content=json.dumps({"text": text}))
    check(PATH, "post", response, [response.json()])
    assert "".join(sketch(block["node"]) for block in response.json()["blocks"]) == expected


@pytest.mark.parametrize("url", ["javascript:a", "JaVaScript:a", "data:image/png;a", "/a", "//a"])
def test_other_links_stay_text(server, url):
    text = f"[a]({url}) ![b]({url})"
    assert sketch(server.post(PATH, text=text)["blocks"][0]["node"]) == f"<p:{text}>"


@pytest.mark.parametrize(
    "formula",
    [r"\(a_{1} + b_{2}\)", "\\[\n\\{x\\} \\\\ y\n\\]", r"$a*b*c \, d$", r"$$ a*b* \% $$"],
)
def test_a_formula_stays_as_it_was_written(formula):
    [block] = parse_markdown(f"*So* {formula}.")["blocks"]
    assert sketch(block["node"]) == f"<p:<em:So> {formula}.>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$5 *or* $6", "$5 <em:or> $6"),
        ("**$5**/**$6**", "<strong:$5>/<strong:$6>"),
        ("*5$* or *6$*", "<em:5$> or <em:6$>"),
        ("$HOME is `a$`", "$HOME is <code:a$>"),
        (r"\[1\] \$a", "[1] $a"),
    ],
)
def test_money_and_escapes_are_no_formulas(text, expected):
    [block] = parse_markdown(text)["blocks"]
    assert sketch(block["node"]) == f"<p:{expected}>"


def test_a_link_that_is_too_long_is_not_escaped():
    [block] = parse_markdown(f"[a](mailto:{'é' * 9000})")["blocks"]
    assert sketch(block["node"]).startswith("<p:[a](mailto:éé")


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_the_text_from_a_blocks_line_on_gives_the_same_blocks(text):
    blocks = parse_markdown(text)["blocks"]
    lines = text.splitlines(keepends=True)
    for index, block in enumerate(blocks):
        tail = parse_markdown("".join(lines[block["line"] :]))["blocks"]
        assert [each["node"] for each in tail] == [each["node"] for each in blocks[index:]]


@pytest.mark.parametrize(
    "text",
    [
        "a" * (MAX_CHARACTERS + 1),
        ">" * 200 + " a",
        "- " * 200 + "a",
        "*a " * 300 + "b* " * 300,
        f"[r]: {URL}{'a' * 5000}\n\n" + "[r] " * 300,
        "|a" * 50 + "\n" + "|-" * 50 + "\n" + "a\n" * 50,
        "|a" * 1001 + "\n" + "|-" * 1001,
        "> # a\nb\n" * 200,
    ],
    ids=["long", "quotes", "lists", "emphasis", "references", "cells", "columns", "rereading"],
)
def test_a_text_beyond_the_limits_is_refused_and_never_cut(server, monkeypatch, text):
    monkeypatch.setattr(markdown, "MAX_TOKENS", 5000)
    monkeypatch.setattr(markdown, "MAX_STEPS", 20_000)
    assert server.post(PATH, 400, text=text)["error"]["param"] == "text"


@pytest.mark.parametrize("piece", ["[a]", "a\n", "`a", "> a\n"])
def test_the_parser_cooperates_all_along(monkeypatch, piece):
    calls = []
    monkeypatch.setattr(markdown, "cooperate", lambda: calls.append(None))
    markdown._parser().parse(piece * 200)
    assert len(calls) >= 150
