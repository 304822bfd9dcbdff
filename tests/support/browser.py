"""Headless Chromium, for tests and benchmarks of the dashboard."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PATIENCE_MS = 120_000


@contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as driver:
        flags = ["--disable-background-networking"]
        with closing(driver.chromium.launch(executable_path=CHROMIUM, args=flags)) as browser:
            yield browser


@contextmanager
def tab(browser, url, token=None, allowed_errors=(), **options):
    """A page in a profile of its own. A console error, or a request to anywhere else, fails the test."""
    with closing(browser.new_context(base_url=url, **options)) as context:
        context.set_default_timeout(PATIENCE_MS)
        page, errors = context.new_page(), []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
        if token:
            page.goto(f"/#token={token}")
            settled(page)
        yield page
        assert not [error for error in errors if not any(word in error for word in allowed_errors)]


def visit(page, route):
    """Returns once the view has drawn all its parts."""
    page.evaluate("() => document.querySelector('main').removeAttribute('aria-busy')")
    page.goto(f"/#{route}")
    settled(page)


def settled(page):
    page.wait_for_selector("main[aria-busy=false]")
    expect(page.locator(".plot:not(:has(svg))")).to_have_count(0)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()
