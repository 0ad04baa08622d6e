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
    ],
    ids=["long", "quotes", "lists", "emphasis", "references", "cells"],
)
def test_a_text_beyond_the_limits_is_refused_and_never_cut(server, monkeypatch, text):
    monkeypatch.setattr(markdown, "MAX_TOKENS", 5000)
    assert server.post(PATH, 400, text=text)["error"]["param"] == "text"


@pytest.mark.parametrize("piece", ["[a]", "a\n", "`a", "> a\n"])
def test_the_parser_cooperates_all_along(monkeypatch, piece):
    calls = []
    monkeypatch.setattr(markdown, "cooperate", lambda: calls.append(None))
    markdown._parser().parse(piece * 200)
    assert len(calls) >= 150
