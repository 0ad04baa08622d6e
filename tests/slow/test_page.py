"""These tests drive the page in headless Chromium."""

import re
import shutil

import pytest

from support import pooling
from support.loading import stalled_daemon
from support.retrieving import serving
from support.serving import scripted, wait_until

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A test fails if the page throws, or breaks its own Content-Security-Policy."""
    errors = []

    def record_policy_violation(message):
        if "Policy" in message.text:
            errors.append(message.text)

    page = browser.new_page()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", record_policy_violation)
    yield page
    page.close()
    assert not errors


def send_message(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_with_thinking_whose_markup_stays_text(page, server):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(server.url)
    markup = '<img src=x onerror="document.title=1"><b>é</b>'
    server.model.says(f"<think>{markup}</think>{markup}")
    page.get_by_label("Thinking").select_option("low")
    send_message(page, "<i>one</i>")
    expect(page.locator("footer")).to_contain_text("tokens/s")
    assert page.locator(".answer").inner_text() == markup
    expect(page.locator(".thought")).to_be_hidden()
    page.locator("summary").click()
    assert page.locator(".thought").inner_text() == markup
    assert page.locator("#log :is(img, b, i)").count() == 0

    server.model.says("Two")
    page.get_by_label("Thinking").select_option("none")
    send_message(page, "two")
    expect(page.locator(".answer").last).to_have_text("Two")
    assert markup in server.model.prompt and server.model.prompt.endswith("<think></think>")
    expect(page.locator("aside")).to_contain_text(re.compile(r"tiny.*4,096.*Decoding[\d.]+", re.S))
    assert all(url.startswith(server.url) for url in requested_urls)


def test_fenced_code_has_a_box_and_goes_back_as_it_came(page, server):
    page.goto(server.url)
    reply = "So:\n```html\n<b>x</b>\n  y\n```\nDone"
    server.model.says(reply)
    send_message(page, "one")
    expect(page.locator("footer")).to_contain_text("tokens/s")
    assert page.locator(".answer code").inner_text() == "<b>x</b>\n  y"
    assert page.locator(".answer span").all_inner_texts() == ["So:", "Done"]
    with page.expect_request("**/completions") as sent:
        send_message(page, "two")
    assert sent.value.post_data_json["messages"][1]["content"] == reply


def test_the_queue_is_live_and_stop_cancels(page, server):
    page.goto(server.url)
    server.model.says("abcdefg" * 500, delay=0.02)
    send_message(page, "one")
    expect(page.locator("#live")).to_contain_text("1 running, 0 waiting")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("footer")).to_have_text("Stopped")
    wait_until(lambda: server.load == (0, 0), 10)

    server.model.says("Fresh")
    page.get_by_role("button", name="New chat").click()
    send_message(page, "two")
    expect(page.locator(".answer")).to_have_text("Fresh")
    assert "one" not in server.model.prompt


def test_a_key_a_refusal_and_a_server_that_stops(page, tiny_model):
    with scripted(tiny_model, api_key="sésame") as server:
        page.goto(server.url)
        expect(page.locator("#state")).to_have_text("locked")
        page.get_by_label("API key").fill("sésame")
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator("#state")).to_have_text("ready")
        send_message(page, "x" * 5000)
        expect(page.locator("footer.failed")).to_contain_text("maximum context length")
    expect(page.locator("#state")).to_have_text("out of reach")


def test_the_page_shows_the_load_and_keeps_what_was_typed(page, host, monkeypatch):
    with stalled_daemon(host, monkeypatch) as server:
        page.goto(server.url)
        expect(page.locator("#state")).to_have_text("loading")
        expect(page.locator("#loading")).to_contain_text(
            re.compile(r"Downloading owner/tiny.* \d+%")
        )
        send_message(page, "early")
        expect(page.get_by_role("button", name="Send")).to_be_disabled()

        server.resume()
        expect(page.locator("#state")).to_have_text("ready", timeout=60_000)
        expect(page.locator("#loading")).to_be_hidden()
        expect(page.get_by_label("Message")).to_have_value("early")
        page.get_by_label("Message").press("Enter")
        expect(page.locator("footer")).to_contain_text("tokens/s", timeout=60_000)


def test_an_embedding_model_is_shown_and_offers_no_chat(page, tmp_path):
    with serving(pooling.write(tmp_path, "bert")) as server:
        page.goto(server.url)
        expect(page.locator("#state")).to_have_text("ready")
        expect(page.get_by_text("POST /v1/embeddings")).to_be_visible()
        expect(page.locator("#model")).to_contain_text("bert")
        expect(page.get_by_label("Message")).to_be_hidden()
