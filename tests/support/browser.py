import contextlib
import shutil

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
_QUIET = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
]


@contextlib.asynccontextmanager
async def browser_page(**options):
    """With `faults`: its errors, its dialogs, and whatever it asks a network for."""
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=_QUIET
        )
        page = await browser.new_page(viewport={"width": 1280, "height": 900}, **options)
        page.faults = []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("dialog", lambda dialog: page.faults.append(dialog))
        page.on("console", lambda line: line.type == "error" and page.faults.append(line.text))
        page.on(
            "request",
            lambda request: request.url.startswith("file:") or page.faults.append(request.url),
        )
        try:
            yield page
        finally:
            await browser.close()
