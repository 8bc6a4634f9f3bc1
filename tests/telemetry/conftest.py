"""Real Chromium, one for each file. A test also fails on a script error or an outside load."""

import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium: see .ci/tools/chromium.sh")
    expect.set_options(timeout=60_000)
    flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    problems, urls = [], []
    page = await browser.new_page()
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    await page.close()
    # Refusals are part of several tests, and Chromium reports each one.
    assert [text for text in problems if not text.startswith("Failed to load resource")] == []
    # Chromium draws a date field's icon from a data URL.
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in urls)
