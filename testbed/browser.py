"""Headless Chromium, on loopback only."""

import contextlib
import re
import urllib.request
from collections.abc import Iterator
from typing import Any

from base import TIMEOUT_S
from playwright.sync_api import Browser, ConsoleMessage, Request, expect, sync_playwright

QUIET = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextlib.contextmanager
def launch(path: str) -> Iterator[Browser]:
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        with contextlib.closing(browser):
            yield browser


def link_in(output: str) -> str | None:
    found = re.search(r"http://\S+#key=\S+(?=\n)", output)
    return found[0] if found else None


def page_of(link: str, route: str) -> str:
    """What the dashboard's script would fetch."""
    origin, _, key = link.partition("#key=")
    request = urllib.request.Request(f"{origin}dashboard/{route}")
    request.add_header("X-Remuster-Token", key)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return str(answer.read().decode())


class Tab:
    """A page with no history, which notes errors of scripts and requests to any other place."""

    def __init__(self, browser: Browser, **options: Any) -> None:
        self.context = browser.new_context(viewport={"width": 1360, "height": 900}, **options)
        self.context.set_default_timeout(TIMEOUT_S * 1000)
        self.page = self.context.new_page()
        self.complaints: list[str] = []
        self.origin = ""
        self.page.on("pageerror", lambda error: self.complaints.append(str(error)))
        self.page.on("console", self._hear)
        self.page.on("request", self._watch)

    def _hear(self, message: ConsoleMessage) -> None:
        if message.type == "error" and "Failed to load resource" not in message.text:
            self.complaints.append(message.text)

    def _watch(self, request: Request) -> None:
        if not request.url.startswith((self.origin, "data:")):
            self.complaints.append(f"a request for {request.url}")

    def open(self, url: str) -> None:
        self.origin = url.partition("#")[0]
        self.page.goto(url)

    def go(self, route: str, text: str) -> None:
        """Waits until the page has this text."""
        self.page.goto(f"{self.origin}#/{route}")
        self.sees(text)

    def sees(self, text: str | re.Pattern[str], within: str = "main") -> None:
        expect(self.page.locator(within)).to_contain_text(text)

    def has(self, selector: str, texts: list[str]) -> None:
        """Waits until just these match."""
        expect(self.page.locator(selector)).to_have_text(list(texts))

    def close(self) -> None:
        self.context.close()
