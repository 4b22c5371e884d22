"""Headless Chromium, which reaches nothing but loopback and local files."""

import contextlib
import os
import shutil
from pathlib import Path


@contextlib.contextmanager
def browser_page(width=1440, height=900):
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Install Chromium, and put it on PATH."
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(120_000)
        try:
            yield page
        except BaseException:
            screenshot(page, "failure")
            raise
        finally:
            browser.close()


def screenshot(page, name, **options):
    """Saved only if SCREENSHOTS names a folder. The pictures in docs/ are made this way."""
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), **options)
