"""When something fails, the page says what happened and what to do, and loses nothing."""

import pytest

from support.loading import stalled_daemon
from support.page_proxy import CHAT
from support.serving import scripted, user, wait_until

pytestmark = pytest.mark.slow


def test_a_key_is_asked_for_checked_and_kept(blank_page, proxy, tiny_model):
    page = blank_page
    with scripted(tiny_model, api_key="sésame") as server:
        proxy.upstream = server
        page.open(proxy.url, "locked")
        page.expect("#problem", "needs its API key")
        page.type("wrong\n", "#key")
        page.expect("#problem", "refused the API key")
        polls = len(proxy.bodies("/health"))
        wait_until(lambda: len(proxy.bodies("/health")) > polls)
        assert len(proxy.bodies("/v1/models")) == 2  # Each refusal is a line in the log.
        page.ask("one")
        page.expect(".outcome", "refused the API key")

        page.type(" sésame \n", "#key")
        page.expect("#state", "ready")
        page.reload()
        server.model.says("*ok*")
        page.click(".retry")
        page.expect(".answer em", ["ok"])
        page.click("#forget-key")
        page.expect("#problem", "needs its API key")


def test_a_server_that_no_longer_wants_a_key_unlocks_the_page(
    blank_page, proxy, server, tiny_model
):
    with scripted(tiny_model, api_key="sesame") as proxy.upstream:
        blank_page.open(proxy.url, "locked")
        proxy.upstream = server
    server.model.says("ok")
    blank_page.ask("one")
    blank_page.expect("#state", "ready")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("down", "cannot be reached. Start it"),
        ((502, "<h1>Bad Gateway</h1>"), "HTTP 502. Check that lucebox is running"),
        ((200, "<form>Sign in</form>"), "such as a proxy"),
        ("frozen", "does not answer. It may be frozen"),
    ],
    ids=["down", "502", "login", "frozen"],
)
def test_a_server_out_of_reach_is_explained_and_a_retry_works(page, proxy, server, fault, words):
    proxy.faults["/"] = fault
    page.ask("one")
    page.expect(".outcome", words)
    page.expect("#problem", words)
    assert page.texts("#state") != ["ready"] and page.texts(".bubble") == ["one"]

    proxy.resume()
    page.expect("#state", "ready")
    server.model.says("Back")
    page.click(".retry")
    page.expect(".answer", ["Back"])
    assert proxy.bodies()[-1]["messages"] == user("one") and not page.visible("#problem")


def test_a_502_for_the_chat_alone_is_explained_and_the_next_message_has_both(page, proxy, server):
    proxy.faults[CHAT] = (502, "Bad Gateway")
    page.ask("one")
    page.expect(".outcome", "HTTP 502")
    proxy.resume()
    server.model.says("ok")
    page.ask("two")
    assert "one\n\ntwo" in server.model.prompt


def test_a_server_that_freezes_before_the_stream(page, proxy):
    proxy.faults[CHAT] = "frozen"
    page.send("one")
    wait_until(proxy.bodies)
    proxy.faults = {"/": "frozen"}
    page.expect(".outcome", "does not answer")


@pytest.mark.parametrize(("is_cut", "words"), [(True, "broke"), (False, "does not answer")])
def test_a_stream_that_is_cut_or_freezes_keeps_its_text(page, proxy, server, is_cut, words):
    server.model.says("Begun and ended")
    proxy.pause("Begun")
    page.send("one")
    page.expect(".answer", ["Begun"])
    if is_cut:
        proxy.cut()
    page.expect(".outcome", words)
    proxy.resume()
    page.ask("two")
    assert "one<|im_end|>\n<|im_start|>assistant\nBegun<|im_end|>" in server.model.prompt


def test_an_error_within_the_stream_is_shown(page, proxy):
    event = 'data: {"error": {"message": "out of memory"}}\n\n'
    proxy.faults[CHAT] = (200, event, "text/event-stream")
    page.ask("one")
    page.expect(".outcome", "The server failed: out of memory. Retry")


def test_a_stop_before_the_first_token_keeps_the_question_for_the_model(page, proxy, server):
    server.model.says("ok")
    proxy.pause("")
    page.send("one")
    wait_until(proxy.bodies)
    page.click("#stop")
    page.expect(".outcome", ["Stopped"])
    proxy.resume()
    page.ask("two")
    assert page.texts(".bubble") == ["one", "two"] and "one\n\ntwo" in server.model.prompt


def test_a_message_that_is_too_long_can_be_edited(page, server):
    page.fill("x" * 5000)
    page.ask("")
    page.expect(".outcome", "too long for the model. Edit your message")
    page.click(".edit")
    page.expect(".editor textarea", ["x" * 5000])
    page.fill("short", ".editor textarea")
    server.model.says("ok")
    page.click(".resend")
    page.expect(".answer", ["ok"])
    assert "xx" not in server.model.prompt and page.texts("#conversations a") == ["short"]


def test_a_retry_replaces_the_reply_unless_it_fails(page, proxy, server):
    server.model.says("First")
    page.ask("one")
    server.model.says("Second")
    page.click(".retry")
    page.expect(".answer", ["Second"])
    assert "First" not in server.model.prompt
    proxy.faults[CHAT] = "down"
    page.click(".retry")
    page.expect("#notices", "The earlier reply is kept")
    assert page.texts(".answer") == ["Second"]


def test_the_page_shows_the_first_load_and_keeps_what_was_typed(blank_page, host, monkeypatch):
    page = blank_page
    with stalled_daemon(host, monkeypatch) as server:
        page.open(server.url, "loading")
        page.expect("#stage", "Downloading owner/tiny")
        page.expect("#percent", "%")
        page.send("early")
        page.expect("#model-note", "still loading")
        server.resume()
        page.expect("#state", "ready")
        assert page.texts("#loading, .notice") == [] and page.texts("#text") == ["early"]
        page.ask("")
        page.expect(".usage", "tokens/s")
        polls = ("/health", "/metrics", "/v1/models", "/page/")
        assert not [path for path in polls if f" {path}" in server.log()]
