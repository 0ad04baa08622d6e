"""Headless Firefox and Chromium, and the page as a user works it."""

import os
import shutil
from contextlib import contextmanager

import pytest

from support.serving import wait_until

BROWSERS = ["firefox", "chromium"]
# The browsers take this name for 127.0.0.1, but not for a secure context, as with a LAN address.
LAN_HOST = "lucebox.test"
DESKTOP = (1360, 860)
PHONE = (390, 700)
WAIT_SECONDS = 60
# These are WebDriver's codes for keys.
TAB = "\ue004"
ENTER = "\ue007"
CONTROL = "\ue009"
ESCAPE = "\ue00c"

FIREFOX_PREFERENCES = {
    "network.dns.localDomains": LAN_HOST,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.security.https_first": False,
    "dom.push.connection.enabled": False,
    "browser.region.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "fission.autostart": False,  # Each site would start a process.
    # Headless, it would say that it has no mouse.
    "ui.primaryPointerCapabilities": 6,
    "ui.allPointerCapabilities": 6,
}
CHROMIUM_ARGUMENTS = [
    "--headless",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {LAN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def _program(*names):
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    pytest.skip(f"needs {names[0]} on the PATH")


@contextmanager
def browser(name, *, dark=False):
    """Both programs are named to Selenium, so it never starts its manager, which downloads."""
    webdriver = pytest.importorskip("selenium.webdriver")
    if name == "firefox":
        options = webdriver.FirefoxOptions()
        options.binary_location = _program("firefox", "firefox-esr")
        options.add_argument("-headless")
        scheme = {"layout.css.prefers-color-scheme.content-override": 0 if dark else 1}
        for preference, value in (FIREFOX_PREFERENCES | scheme).items():
            options.set_preference(preference, value)
        service = webdriver.FirefoxService(_program("geckodriver"))
        start = webdriver.Firefox
    else:
        options = webdriver.ChromeOptions()
        options.binary_location = _program("chromium", "chromium-browser")
        for argument in CHROMIUM_ARGUMENTS:
            options.add_argument(argument)
        options.add_argument(f"--blink-settings=preferredColorScheme={0 if dark else 1}")
        if os.geteuid() == 0:
            options.add_argument("--no-sandbox")
        service = webdriver.ChromeService(_program("chromedriver"))
        start = webdriver.Chrome
    options.enable_bidi = True  # Only this protocol can make the viewport as narrow as a phone's.
    with start(options=options, service=service) as driver:
        yield driver


class Page:
    """Elements are named by CSS selectors. Whatever reads one waits for it."""

    def __init__(self, driver):
        self.driver = driver
        self.run = driver.execute_script

    def open(self, url, state="ready"):
        self.driver.get(url)
        self.expect("#state", state)

    def reload(self, state="ready"):
        self.driver.refresh()
        self.expect("#state", state)

    def resize(self, size):
        viewport = {"width": size[0], "height": size[1]}
        context = self.driver.current_window_handle
        self.driver.browsing_context.set_viewport(context=context, viewport=viewport)
        wait_until(lambda: self.run("return innerWidth") == size[0])

    def visible(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])]"
        return self.run(f"{script}.filter((node) => node.checkVisibility())", selector)

    def find(self, selector, index=-1):
        return wait_until(lambda: self.visible(selector), WAIT_SECONDS)[index]

    def texts(self, selector):
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((node) => node.checkVisibility())
            .map((node) => node.value && node.tagName != "LI" ? node.value : node.textContent)"""
        return self.run(script, selector)

    def expect(self, selector, expected):
        """Waits until a visible match contains a text, or until the matches have just these."""

        def holds():
            texts = self.texts(selector)
            if isinstance(expected, list):
                return texts == expected
            return any(expected in text for text in texts)

        try:
            wait_until(holds, WAIT_SECONDS)
        except AssertionError:
            raise AssertionError(f"{selector}: {self.texts(selector)}, not {expected!r}") from None

    def click(self, selector, index=-1):
        self.find(selector, index).click()

    def double_click(self, selector):
        self._actions().double_click(self.find(selector)).perform()

    def press(self, *keys):
        self._actions().send_keys("".join(keys).replace("\n", ENTER)).perform()

    def type(self, text, selector="#text"):
        self.find(selector).send_keys(text.replace("\n", ENTER))

    def fill(self, text, selector="#text"):
        """Replaces the text at once, as a paste would."""
        script = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
        self.run(script, self.find(selector), text)

    def choose(self, selector, value):
        option = f'{selector} option[value="{value}"]'
        wait_until(lambda: self.driver.find_elements("css selector", option))[0].click()

    def send(self, text):
        self.type(text + "\n")

    def ask(self, text):
        """Sends a message, and waits until its reply has ended."""
        count = len(self.visible(".reply"))
        self.send(text)
        wait_until(lambda: len(self.visible(".reply footer")) > count, WAIT_SECONDS)

    def pasted(self):
        """Returns what the clipboard holds, by pasting it into the empty draft."""
        self.fill("")
        self.type(f"{CONTROL}v")
        return wait_until(lambda: self.texts("#text")[0])

    def is_in_view(self, selector):
        script = """const box = arguments[0].getBoundingClientRect();
            return [box.top + 2, box.bottom - 2].every((y) =>
                arguments[0].contains(document.elementFromPoint(box.left + box.width / 2, y)))"""
        return self.run(script, self.find(selector))

    def stored(self):
        """Returns all records of the page's database, as JSON."""
        script = """const [done] = arguments;
            indexedDB.open(`lucebox ${location.pathname}`).onsuccess = async ({target}) => {
                const names = [...target.result.objectStoreNames];
                const transaction = target.result.transaction(names);
                const requests = names.map((name) => transaction.objectStore(name).getAll());
                transaction.oncomplete = () => {
                    target.result.close();
                    done(JSON.stringify(requests.map(({result}) => result)));
                };
            }"""
        return self.driver.execute_async_script(script)

    def wait_for_stored(self, text):
        wait_until(lambda: text in self.stored(), WAIT_SECONDS)

    def new_tab(self):
        self.driver.switch_to.new_window("tab")
        self.resize(DESKTOP)
        return self.driver.current_window_handle

    def _actions(self):
        from selenium.webdriver import ActionChains

        return ActionChains(self.driver, duration=0)
