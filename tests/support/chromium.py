"""A real browser, and a viewer in a process of its own for it to open."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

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
def viewer(store):
    """Gives the address that it prints. The process has none of the workflows' code."""
    command = [sys.executable, "-c", _SERVE, str(store)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(10)
            finally:
                process.kill()
