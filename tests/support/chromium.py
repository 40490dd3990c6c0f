"""A real browser, and a viewer in a process of its own for it to open."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlencode

from support import need

_SERVE = "import sys; from anabranch._web import serve_viewer; serve_viewer(sys.argv[1])"


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")
    need(path, "chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def visiting(browser, address, name):
    """Gives a function that opens a place in a page of its own, at 1280 by 720.

    No page may raise anything, or ask anything of another server. With `VIEWER_SCREENSHOTS` set to
    a folder, the last page is saved there under `name`, in light and in dark.
    """
    permissions = ["clipboard-read", "clipboard-write"]
    context = browser.new_context(viewport={"width": 1280, "height": 720}, permissions=permissions)
    origin = address.partition("?")[0]
    faults = []
    context.on("weberror", lambda raised: faults.append(raised.error))
    context.on("request", lambda asked: origin in asked.url or faults.append(asked.url))

    def visit(**place):
        page = context.new_page()
        page.goto(f"{address}#{urlencode(place)}")
        return page

    with context:
        yield visit
        for scheme in ("light", "dark") if "VIEWER_SCREENSHOTS" in os.environ else ():
            context.pages[-1].emulate_media(color_scheme=scheme)
            context.pages[-1].wait_for_selector(f"[data-theme={scheme}]")
            path = f"{os.environ['VIEWER_SCREENSHOTS']}/{name}-{scheme}.png"
            context.pages[-1].screenshot(path=path)
    assert not faults


@contextmanager
def viewer(store):
    """Gives the address that it prints. The process has none of the workflows' code."""
    command = [sys.executable, "-c", _SERVE, str(store)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().strip()
            assert address, "The viewer did not start."
            yield address
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(10)
            finally:
                process.kill()
