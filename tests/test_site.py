"""The manual as `make docs` builds it."""

import html
import re
import runpy
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import ROOT
from support.chromium import chromium


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The build fails on a link or an anchor that leads nowhere, and on a page that is unlisted."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", folder]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return folder


def test_the_reference_has_every_promised_name(site):
    api = runpy.run_path(str(ROOT / "scripts/api_reference.py"))
    page = (site / "api/index.html").read_text()
    promised = {f"{one}.{name}" for one in api["modules"]() for name in api["exported"](one)}
    assert promised - set(re.findall(r'id="([\w.]+)"', page)) == set()
    assert "It calls tools until it has an answer." in html.unescape(page)


def test_search_works_and_nothing_is_loaded_from_another_host(site):
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, chromium() as browser:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        origin = f"http://127.0.0.1:{server.server_port}/"
        elsewhere = []

        def refuse(route):
            elsewhere.append(route.request.url)
            route.abort()

        context = browser.new_context()
        context.set_default_timeout(120_000)
        context.route(lambda url: not url.startswith(origin), refuse)
        page = context.new_page()
        page.goto(f"{origin}tutorial/?q=rewind")
        page.locator('.md-search-result__link[href*="threads/"]').first.click()
        page.wait_for_url("**/threads/**")
        server.shutdown()
    assert elsewhere == []
    loaded = re.compile(r'<(?:script|link|img|iframe)\b[^>]*(?:src|href)="(?:https?:)?//')
    assert [file for file in site.rglob("*.html") if loaded.search(file.read_text())] == []
