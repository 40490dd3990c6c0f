"""Runs the Python in the README and the manual, against a model that answers anything."""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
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
    def message(self, request):
        _, typed, schema = str(request["messages"][0]["content"]).partition("of this schema: ")
        schema = typed and json.JSONDecoder().raw_decode(schema)[0]
        text = json.dumps(simplest(schema, schema)) if typed else "An answer."
        return {"role": "assistant", "content": text}

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        choice = {"message": self.message(request), "finish_reason": "stop"}
        usage = {"prompt_tokens": 10, "completion_tokens": 3, "cost": 0.0001}
        body = json.dumps({"choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class Coder(Anything):
    """Writes its task into a file that is named after the task's first word."""

    def message(self, request):
        last = request["messages"][-1]
        if last["role"] == "tool":
            return super().message(request)
        arguments = json.dumps({"path": last["content"].split()[0], "content": last["content"]})
        function = {"name": "write_file", "arguments": arguments}
        call = {"id": "1", "type": "function", "function": function}
        return {"role": "assistant", "tool_calls": [call]}


@contextmanager
def serving(model):
    with ThreadingHTTPServer(("127.0.0.1", 0), model, bind_and_activate=False) as server:
        server.request_queue_size = 256
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


@pytest.fixture(scope="module")
def model_url():
    with serving(Anything) as url:
        yield url


def execute(code, model_url, folder):
    """Returns what it prints."""
    (folder / "page.py").write_text(code)
    settings = {
        "ANABRANCH_MODEL": "openai:any",
        "OPENAI_BASE_URL": model_url,
        "OPENAI_API_KEY": "x",
    }
    done = subprocess.run(
        [sys.executable, "page.py"],
        cwd=folder,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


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
    execute("\n".join(b["code"] for b in blocks if not b["title"]), model_url, tmp_path)


def test_the_readme_opens_with_a_whole_short_program(model_url, tmp_path):
    code = BLOCK.search(PAGES[0].read_text())["code"]
    assert len(code.splitlines()) < 20
    printed = execute(code, model_url, tmp_path)
    assert "food.md" in printed and "games.md" in printed


def test_the_readmes_coding_agents_commit_their_work(tmp_path):
    def git(*args):
        return subprocess.check_output(["git", *args], cwd=tmp_path, text=True)

    git("init", "-q")
    git("config", "user.name", "Ada")
    git("config", "user.email", "ada@example.com")
    git("commit", "-q", "--allow-empty", "-m", "Begin")
    blocks = BLOCK.finditer(PAGES[0].read_text())
    (code,) = [block["code"] for block in blocks if "git repository" in block["title"]]
    with serving(Coder) as url:
        execute(f"import anabranch as ab\n{code}", url, tmp_path)
    assert git("diff", "--name-only", "HEAD", "agents").split() == ["Add", "Mend"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
