"""Runs the Python in the README and the manual, against a model that answers anything."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python(?P<title>[^\n]*)\n(?P<code>.*?)^```", re.M | re.S)


def simplest(schema, root):
    if "$ref" in schema:
        return simplest(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "anyOf" in schema:
        return simplest(schema["anyOf"][0], root)
    if "enum" in schema:
        return schema["enum"][-1]  # for a selector that may stop, that is "none"
    if schema.get("type") == "object":
        return {key: simplest(value, root) for key, value in schema.get("properties", {}).items()}
    plain = {"array": [], "integer": 1, "number": 1, "boolean": True, "null": None}
    return schema.get("const", plain.get(schema.get("type"), "An answer."))


class Anything(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        _, typed, schema = str(request["messages"][0]["content"]).partition("of this schema: ")
        schema = typed and json.JSONDecoder().raw_decode(schema)[0]
        text = json.dumps(simplest(schema, schema)) if typed else "An answer."
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 10, "completion_tokens": 3, "cost": 0.0001}
        body = json.dumps({"choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def model_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Anything, bind_and_activate=False) as server:
        server.request_queue_size = 256
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_code_runs(page, model_url, tmp_path):
    blocks = list(BLOCK.finditer(page.read_text()))
    for block in blocks:
        compile(block["code"], page.name, "exec")
        # An excerpt of an example is run by that example's test.
        if excerpt := re.search(r'title="(examples/.*)"', block["title"]):
            assert block["code"] in (ROOT / excerpt[1]).read_text()
    (tmp_path / "page.py").write_text("\n".join(b["code"] for b in blocks if not b["title"]))
    settings = {
        "ANABRANCH_MODEL": "openai:any",
        "OPENAI_BASE_URL": model_url,
        "OPENAI_API_KEY": "x",
    }
    done = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
