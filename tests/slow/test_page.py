"""The page's chat in Firefox and Chromium: formatting, thinking, layout and accidents."""

import pytest

from support.browsers import ESCAPE, PHONE, TAB
from support.serving import scripted, wait_until

pytestmark = pytest.mark.slow

SELECT = """const text = arguments[0].firstChild;
    getSelection().setBaseAndExtent(text, 0, text, arguments[1])"""
MARKDOWN = """\
# Title

| Name | Size |
|:--|--:|
| **a** | `1` |

3. three
   - ~~inner~~
4. *four*

> quoted

```python title="a.py"
if x:
    y()
```

~~~
tilde
~~~

````md
```
fence
```
````

See [this][ref] and https://example.invalid/a_(b).

[ref]: https://example.invalid/ref

```sh
never closed"""


def test_a_chat_straight_from_the_daemon_loads_nothing_else(blank_page, tiny_model):
    page = blank_page
    with scripted(tiny_model) as server:
        page.open(server.url)
        server.model.says("Hello **you**")
        page.ask("hi")
        page.expect(".answer strong", ["you"])
        page.expect(".usage", "tokens/s")
        page.click(".reply .copy")
        page.expect(".reply .copy", "Copied")
        assert page.run("return isSecureContext") and page.pasted() == "Hello **you**"
        urls = page.run("return performance.getEntriesByType('resource').map(({name}) => name)")
        assert urls and all(url.startswith(server.url) for url in urls)
        assert not page.visible("#forget-key")


def test_markdown_is_formatted_and_goes_back_as_it_came(page, proxy, server):
    server.model.says(MARKDOWN, delay=0.003)
    page.ask("one")
    page.expect(".answer a", ["this", "https://example.invalid/a_(b)"])
    assert page.texts(".answer h1") == ["Title"]
    assert page.texts(".answer :is(th, td)") == ["Name", "Size", "a", "1"]
    assert page.find(".answer td").value_of_css_property("text-align") == "right"
    assert page.texts(".answer ol[start='3'] ul s") == ["inner"]
    assert page.texts(".answer blockquote") == ["quoted"]
    codes = ["if x:\n    y()", "tilde", "```\nfence\n```", "never closed"]
    assert page.texts(".answer pre") == codes
    assert page.texts(".code span") == ['python title="a.py"', "", "md", "sh"]
    assert page.find(".answer a").get_attribute("rel") == "noopener noreferrer"

    assert not page.run("return isSecureContext")
    page.click(".code .copy", 0)
    assert page.pasted() == codes[0]
    page.click(".reply footer .copy")
    assert page.pasted() == MARKDOWN
    page.fill("")
    server.model.says("ok")
    page.ask("two")
    assert proxy.bodies()[-1]["messages"][1] == {"role": "assistant", "content": MARKDOWN}


def test_markup_stays_text_and_images_are_not_fetched(page, proxy, server):
    html = '<img src=x onerror="document.title=1"><script>1</script> [a](javascript:alert(1))'
    server.model.says(f"<think>{html}</think>{html}\n\n![cat]({proxy.url}cat.png)")
    page.choose("#effort", "low")
    page.ask("<i>one</i>")
    page.expect(".answer p", [html, "cat"])
    page.click(".reply summary")
    assert page.texts(".thought") == [html] and page.texts(".bubble") == ["<i>one</i>"]
    assert page.run("return document.querySelector('#turns :is(img, script, i)')") is None
    assert page.texts(".answer a") == ["cat"] and not proxy.bodies("/cat.png")


def test_the_page_builds_only_its_own_elements_whatever_the_parser_says(page, proxy, server):
    nodes = [
        '{"tag": "script", "children": ["1"]}',
        '{"tag": "a", "href": "javascript:1", "children": ["2"]}',
    ]
    blocks = ", ".join(f'{{"line": 0, "node": {node}}}' for node in nodes)
    proxy.faults["/page/markdown"] = (200, f'{{"blocks": [{blocks}]}}')
    server.model.says("x")
    page.ask("one")
    page.expect(".answer > span", ["1", "2"])


def test_a_stream_shows_at_once_keeps_a_selection_and_sends_only_its_tail(page, proxy, server):
    server.model.says("Start here, **bold** too\n\n- a\n\n```\ncode\nmore\n```\n\nMid\n\n*End*")
    proxy.pause("Start here, **bo")
    page.send("one")
    page.expect(".answer", "Start here, **bo")
    page.run(SELECT, page.find(".answer p"), 5)
    proxy.pause("code")
    page.expect(".answer pre", ["code"])
    assert page.run("return getSelection().toString()") == "Start"
    page.run(SELECT, page.find(".answer pre code"), 4)
    proxy.pause("Mid")
    page.expect(".answer > p", ["Start here, bold too", "Mid"])
    page.expect(".answer pre", ["code\nmore"])
    assert proxy.bodies("/page/markdown")[-1]["text"].startswith(("- a", "```"))
    proxy.resume()
    page.expect(".answer em", ["End"])
    page.find(".reply footer")
    assert page.run("return getSelection().toString()") == "code"


def test_a_growing_code_block_is_not_parsed_again_until_it_may_end(page, proxy, server):
    server.model.says("```\nfirst\n" + "a[0] *= 2\n" * 20 + "last\n```\n\n*End* here")
    proxy.pause("first")
    page.send("one")
    page.expect(".answer pre", ["first"])
    page.wait_for_stored('"children":["first"]')
    proxy.pause("last")
    page.wait_for_stored("last")
    proxy.pause("*End*")
    page.expect(".answer em", ["End"])
    texts = [body["text"] for body in proxy.bodies("/page/markdown")]
    assert all("last\n```" in text for text in texts if "a[0]" in text)


def test_words_that_are_not_parsed_yet_stay_in_their_cell(page, proxy, server):
    server.model.says("|a|b|\n|-|-|\n|one two|three|")
    proxy.pause("one")
    page.send("one")
    page.expect(".answer td", ["one", ""])
    proxy.faults["/page/markdown"] = "down"
    proxy.pause("two")
    page.expect(".answer td", ["one two", ""])


def test_a_reply_that_cannot_be_parsed_is_shown_as_text(page, server):
    server.model.says(">" * 200 + " deep")
    page.ask("one")
    page.expect(".answer", " deep")


def test_thinking_is_in_a_fold_and_has_an_effort(page, proxy, server):
    server.model.says("<think>Let me see</think>Four")
    page.choose("#effort", "high")
    proxy.pause("Let me")
    page.send("one")
    page.expect(".thought", ["Let me"])
    proxy.resume()
    page.expect(".answer", ["Four"])
    page.expect(".thought", [])
    assert proxy.bodies()[0]["reasoning_effort"] == "high"
    page.wait_for_stored("Four")
    page.reload()
    page.click(".reply summary")
    page.expect(".thought", ["Let me see"])
    page.expect("#effort", ["high"])

    server.model.says("Two")
    page.choose("#effort", "none")
    page.ask("two")
    assert "Let me see" in server.model.prompt and server.model.prompt.endswith("<think></think>")


def test_the_system_prompt_is_sent_and_new_chats_start_with_it(page, proxy, server):
    server.model.says("ok")
    page.click("#system-fold summary")
    page.type("Be brief.", "#system")
    page.ask("one")
    assert server.model.prompt.startswith("<|im_start|>system\nBe brief.")
    page.click("#new-chat")
    page.expect("#system", ["Be brief."])
    page.fill("Be long.", "#system")
    page.click("#conversations a")
    page.expect("#system", ["Be brief."])


def test_the_status_is_live_and_stop_cancels(page, server):
    server.model.says("abcdefg" * 500, delay=0.1)
    page.send("one")
    page.expect("#live", "1 running, 0 waiting")
    for chart in ("#prefill", "#decode"):
        page.expect(f"{chart} b", "tokens/s")
        assert page.run("return arguments[0].getBBox().height", page.find(f"{chart} path")) == 1
    page.expect("#facts", "4,096")
    page.expect("#budget", "Kept for the reply")
    page.click("#stop")
    page.expect(".outcome", ["Stopped"])
    wait_until(lambda: server.load == (0, 0))


def test_a_hidden_tab_does_not_poll(page, proxy):
    page.run("""window.calls = [];
        const original = fetch;
        window.fetch = (path, options) => {
            if (path == "health") calls.push(document.hidden);
            return original(path, options);
        }""")
    hidden = page.driver.current_window_handle
    page.new_tab()
    page.open(proxy.url)
    polls = len(proxy.bodies("/health"))
    wait_until(lambda: len(proxy.bodies("/health")) >= polls + 3)
    page.driver.switch_to.window(hidden)
    assert True not in wait_until(lambda: page.run("return calls"))
    assert len(proxy.bodies("/v1/models")) < len(proxy.bodies("/metrics"))


def test_on_a_phone_the_question_and_its_answer_stay_in_view(page, server):
    page.resize(PHONE)
    server.model.says("Short.")
    page.ask("A short question")
    assert all(map(page.is_in_view, [".bubble", ".answer", "#text", "#send", "#model"]))

    wide = f"```\n{'x' * 200}\n```\n\n{'|wide' * 20}|\n{'|-' * 20}|\n\n{'y' * 200}"
    server.model.says("line\n\n" * 40 + wide)
    page.ask("A long one")
    page.find(".answer table")
    server.model.says("Again short.")
    page.ask("And a short one")
    wait_until(lambda: page.is_in_view(".bubble") and page.is_in_view(".answer"))
    assert page.run("return [document.body.scrollWidth, log.scrollWidth <= 390]") == [390, True]

    assert not page.visible("#sidebar, #status")
    page.click("#show-status")
    page.expect("#facts", "tiny")
    page.press(ESCAPE)
    page.click("#show-sidebar")
    page.click("#new-chat")
    page.expect(".bubble", [])
    assert not page.visible("#sidebar, #status")


def test_a_reader_who_scrolls_up_is_left_there(page, proxy, server):
    server.model.says("line\n\n" * 50 + "middle\n\n" + "line\n\n" * 20 + "end")
    proxy.pause("middle")
    page.send("one")
    page.expect(".answer > p:nth-child(51)", ["middle"])
    wait_until(lambda: page.is_in_view(".answer p"))
    page.run("log.scrollTop = 0")
    page.find("#to-end")
    proxy.resume()
    page.expect(".answer > p:nth-child(72)", ["end"])
    assert page.is_in_view(".bubble")
    page.click("#to-end")
    wait_until(lambda: page.is_in_view(".answer p"))


def test_an_old_selection_does_not_keep_the_next_reply_out_of_view(page, server):
    server.model.says("Start here")
    page.ask("one")
    page.type("two")
    page.run(SELECT, page.find(".answer p"), 5)
    server.model.says("line\n\n" * 40 + "end")
    page.click("#send")
    page.expect(".answer > p:nth-child(41)", ["end"])
    wait_until(lambda: page.is_in_view(".answer p"))


def test_a_token_touches_no_earlier_turn(page, proxy, server):
    server.model.says("Begun and *ended*")
    page.ask("one")
    page.expect(".answer em", ["ended"])
    proxy.pause("Begun")
    page.send("two")
    page.expect(".answer", ["Begun and ended", "Begun"])
    page.run("""window.touches = 0;
        const observer = new MutationObserver(() => window.touches++);
        for (const turn of [...turns.children].slice(0, -1)) {
            observer.observe(turn, {subtree: true, attributes: true, childList: true});
        }""")
    proxy.resume()
    page.expect(".answer em", ["ended", "ended"])
    assert page.run("return window.touches") == 0


def test_each_block_has_the_direction_of_its_own_text(page, server):
    server.model.says("English\n\nשלום `f()`\n\n- אחת\n\n> ציטוט\n\n1. one")
    page.ask("one")
    page.find(".answer ol")
    blocks = page.visible(".answer > *, .answer code")
    directions = [block.value_of_css_property("direction") for block in blocks]
    assert directions == ["ltr", "rtl", "ltr", "rtl", "rtl", "ltr"]


def test_tab_and_enter_erase_nothing_and_stop_nothing(page, proxy, server):
    server.model.says("First reply")
    page.ask("one")
    page.press(TAB, "\n")
    proxy.pause("First")
    page.type("two")
    page.press(TAB, "\n")
    page.expect(".answer", ["First reply", "First"])
    page.type("draft")
    page.press("\n", TAB, "\n")
    proxy.resume()
    page.expect(".answer", ["First reply", "First reply"])
    assert page.texts(".bubble") == ["one", "two"] and page.texts("#text") == ["draft"]


def test_double_clicks_do_one_thing(page, proxy, server):
    server.model.says("First reply")
    proxy.pause("First")
    page.type("one")
    page.double_click("#send")
    page.expect(".answer", ["First"])
    page.type("draft")
    page.double_click("#stop")
    page.expect(".outcome", ["Stopped"])
    page.press("\n")
    assert page.texts("#text") == ["draft"] and len(proxy.bodies()) == 1
    proxy.resume()
    page.double_click(".retry")
    page.expect(".answer", ["First reply"])
    assert len(proxy.bodies()) == 2


def test_every_control_has_a_name_and_the_reply_is_announced_once(page, server):
    server.model.says("The reply")
    page.ask("one")
    page.expect("#announcement", ["The reply"])
    controls = page.visible("button, a, select, textarea, summary, svg[role]")
    assert len(controls) > 10 and all(control.accessible_name for control in controls)
