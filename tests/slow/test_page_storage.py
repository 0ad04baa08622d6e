"""What the page keeps in the browser, through reloads and beside other tabs."""

import pytest

from support.serving import wait_until

pytestmark = pytest.mark.slow

ENTRIES = "#conversations a"
BLOCK_STORAGE = """for (const name of ["indexedDB", "localStorage", "sessionStorage"]) {
    Object.defineProperty(window, name, {get() { throw new DOMException("", "SecurityError"); }});
}"""
FILL_STORAGE = """window.put = IDBObjectStore.prototype.put;
    IDBObjectStore.prototype.put = () => { throw new DOMException("", "QuotaExceededError"); }"""


def test_a_reload_keeps_the_chats_the_drafts_and_the_system_prompt(page, proxy, server):
    server.model.says("- a\n- b")
    page.click("#system-fold summary")
    page.type("Be brief.", "#system")
    page.ask("one")
    page.type("first draft")
    page.click("#new-chat")
    page.ask("two")
    page.wait_for_stored('"isFinal":true')
    page.type("second draft")
    page.reload()
    assert page.texts(".bubble") == ["two"] and page.texts("#text") == ["second draft"]
    assert page.texts(ENTRIES) == ["two", "one"] and page.texts("#system-preview") == ["Be brief."]

    proxy.faults = dict.fromkeys(["/health", "/v1", "/page/markdown"], "down")
    page.reload("out of reach")
    page.click(ENTRIES)
    page.expect(".bubble", ["one"])
    assert page.texts(".answer li") == ["a", "b"] and page.texts("#text") == ["first draft"]
    page.driver.back()
    page.expect(".bubble", ["two"])


def test_a_draft_alone_is_listed_and_a_new_tab_opens_it(page, proxy):
    page.type("unsent")
    page.wait_for_stored("unsent")
    page.new_tab()
    page.open(proxy.url)
    assert page.texts(ENTRIES) == ["Draft: unsent"] and page.texts("#text") == ["unsent"]
    page.fill("")
    page.expect(ENTRIES, [])


def test_a_reload_in_mid_stream_keeps_what_has_come(page, proxy, server):
    server.model.says("So **far** and no further")
    proxy.pause("So **far** and")
    page.send("one")
    page.wait_for_stored("So **far** and")
    page.reload()
    page.expect(".answer", ["So far and"])
    page.expect(".outcome", "Unfinished")
    proxy.resume()
    page.ask("two")
    contents = [message["content"] for message in proxy.bodies()[-1]["messages"]]
    assert contents == ["one", "So **far** and", "two"]


def test_a_reload_while_a_retry_waits_keeps_the_earlier_reply(page, proxy, server):
    server.model.says("First")
    page.ask("one")
    page.wait_for_stored('"isFinal":true')
    proxy.pause("")
    page.click(".retry")
    wait_until(lambda: len(proxy.bodies()) == 2)
    page.type("draft")
    page.wait_for_stored("draft")
    page.reload()
    page.expect(".answer", ["First"])


def test_a_reply_goes_on_while_another_chat_is_shown(page, proxy, server):
    server.model.says("Begun and ended")
    proxy.pause("Begun")
    page.send("one")
    page.expect(".answer", ["Begun"])
    page.click("#new-chat")
    proxy.resume()
    page.wait_for_stored("Begun and ended")
    assert not page.visible(".answer")
    page.click(ENTRIES)
    page.expect(".answer", ["Begun and ended"])


def test_deleting_asks_first_and_leaves_nothing(page, proxy, server):
    server.model.says("Begun and ended")
    page.ask("kept")
    page.click("#new-chat")
    proxy.pause("Begun")
    page.send("doomed")
    page.expect(".answer", ["Begun"])
    page.click(".delete", 0)
    page.expect("#confirm", "doomed")
    page.press("\n")
    page.expect("#confirm", [])
    assert page.texts(ENTRIES) == ["doomed", "kept"]
    page.click(".delete", 0)
    page.click("#confirm-delete")
    page.expect(ENTRIES, ["kept"])
    assert not page.visible(".bubble")
    wait_until(lambda: "doomed" not in page.stored())
    page.reload()
    assert page.texts(ENTRIES) == ["kept"]


def test_two_tabs_share_turns_and_keep_their_own_drafts(page, proxy, server):
    server.model.says("ok")
    page.ask("one")
    page.type("left draft")
    page.wait_for_stored("left draft")
    left = page.driver.current_window_handle
    page.new_tab()
    page.open(proxy.url)
    page.fill("")
    page.ask("two")
    page.click("#new-chat")
    page.ask("other")
    page.driver.switch_to.window(left)
    page.expect(".bubble", ["one", "two"])
    page.expect(ENTRIES, ["other", "one"])
    page.reload()
    assert page.texts("#text") == ["left draft"]


def test_two_tabs_that_write_one_chat_at_once_each_keep_theirs(page, proxy, server):
    server.model.says("Begun and ended")
    proxy.pause("Begun")
    page.send("one")
    page.wait_for_stored("Begun")
    left = page.driver.current_window_handle
    page.new_tab()
    page.open(proxy.url)
    server.model.says("Right")
    page.ask("two")
    page.wait_for_stored("Right")
    proxy.resume()
    page.expect(ENTRIES, ["one", "one"])
    page.reload()
    assert page.texts(".answer") == ["Begun", "Right"]
    page.driver.switch_to.window(left)
    page.expect("#notices", "copy")
    page.wait_for_stored("Begun and ended")
    page.reload()
    assert page.texts(".answer") == ["Begun and ended"]


def test_blocked_storage_is_said_and_the_chat_works(blank_page, proxy, server):
    page = blank_page
    proxy.probe += BLOCK_STORAGE
    page.open(proxy.url)
    page.expect("#notices", "blocks this page's storage")
    server.model.says("ok")
    page.ask("one")
    page.click("#new-chat")
    page.click(ENTRIES)
    page.expect(".answer", ["ok"])


def test_full_storage_is_said_and_a_deletion_makes_room(page, server):
    server.model.says("ok")
    page.ask("old")
    page.wait_for_stored('"isFinal":true')
    page.click("#new-chat")
    page.run(FILL_STORAGE)
    page.ask("new")
    page.expect("#notices", "storage is full")
    page.run("IDBObjectStore.prototype.put = put")
    page.click(".delete")
    page.click("#confirm-delete")
    page.expect("#notices p", [])
    page.reload()
    assert page.texts(ENTRIES) == ["new"] and page.texts(".answer") == ["ok"]


def test_an_edit_survives_a_reload_and_never_drops_later_messages(page, proxy, server):
    server.model.says("ok")
    page.ask("one")
    page.ask("two")
    page.click(".edit")
    page.press(" more")
    page.wait_for_stored("two more")
    page.reload()
    page.click(".resend")
    page.expect(".bubble", ["one", "two more"])
    page.find(".retry")
    assert [m["content"] for m in proxy.bodies()[-1]["messages"]] == ["one", "ok", "two more"]

    page.click(".edit", 0)
    page.press(" again\n")
    page.expect(".bubble", ["one again"])
    page.expect(ENTRIES, ["one again", "one"])
    page.click(ENTRIES)
    page.expect(".bubble", ["one", "two more"])
    assert not page.visible(".editor")
