"""A headless Chromium whose pages reach nothing but files and one named server on this machine.

A test module imports the fixture `browser`, and opens a page with `with visit(browser, url) as tab`.
"""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import Page, sync_playwright

LOOPBACK = ("127.0.0.1", "localhost")
FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
    # What the browser asks for on its own behalf passes no page's routes.
    "--host-resolver-rules=MAP * ~NOTFOUND, " + ", ".join(f"EXCLUDE {host}" for host in LOOPBACK),
)
WIDTHS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 740}}
every_width = pytest.mark.parametrize("viewport", WIDTHS.values(), ids=WIDTHS)


@dataclass
class Tab:
    page: Page
    #: The addresses that the page asked for and was refused.
    blocked: list[str] = field(default_factory=list)
    #: Uncaught exceptions and errors on the console, where breaches of a content security policy also appear.
    errors: list[str] = field(default_factory=list)


@contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.fail("These tests need `chromium` on PATH. On Debian, run `apt-get install chromium`.", pytrace=False)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as launched:
        yield launched


@pytest.fixture(scope="module")
def browser():
    """It ends with the module, because Playwright's event loop would break a later test's `asyncio.run`."""
    with chromium() as launched:
        yield launched


@contextmanager
def visit(browser, url, *, origin=None, **options):
    """Opens `url` in a fresh profile. `origin`, such as `http://127.0.0.1:5000`, is the one server that it may reach.

    The options are those of Playwright's `new_context`, such as `viewport` and `color_scheme`.
    """
    allowed = urlsplit(origin) if origin else None
    assert allowed is None or allowed.hostname in LOOPBACK, f"{origin} is not on this machine"

    def judge(route):
        asked = urlsplit(route.request.url)
        if asked.scheme in ("file", "data", "blob") or (allowed and asked[:2] == allowed[:2]):
            route.continue_()
        else:
            tab.blocked.append(route.request.url)
            route.abort()

    with browser.new_context(service_workers="block", **options) as context:
        context.route("**/*", judge)
        # A routed socket connects to no server unless its handler says so.
        context.route_web_socket("**/*", lambda socket: tab.blocked.append(socket.url))
        tab = Tab(context.new_page())
        tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
        tab.page.on("console", lambda message: tab.errors.append(message.text) if message.type == "error" else None)
        tab.page.goto(url)
        yield tab
