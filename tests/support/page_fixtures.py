"""The fixtures of the page's tests, which each run in both browsers."""

import pytest

from support.browsers import BROWSERS, Page, browser
from support.page_proxy import proxy_before


@pytest.fixture(scope="session", params=BROWSERS)
def driver(request):
    with browser(request.param) as started:
        yield started


@pytest.fixture
def proxy(server):
    """A test fails if the page throws, breaks its policy, or asks for a path without the prefix."""
    with proxy_before(server) as running:
        yield running
    assert not running.errors


@pytest.fixture
def blank_page(driver, proxy):
    first_tab = driver.current_window_handle
    page = Page(driver)
    page.new_tab()
    yield page
    for tab in set(driver.window_handles) - {first_tab}:
        driver.switch_to.window(tab)
        driver.close()
    driver.switch_to.window(first_tab)


@pytest.fixture
def page(blank_page, proxy):
    """It is served as on a LAN, over plain HTTP, and under a path prefix."""
    blank_page.open(proxy.url)
    return blank_page
