"""A real llama-server on loopback, with a model that is just able to call a tool."""

import http.client
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from support import TOOLS, free_port, need

KEY = "llama-test-key"
HOME = TOOLS / "llama-server"


def _is_ready(port):
    with (
        suppress(OSError),
        closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as link,
    ):
        link.request("GET", "/health")
        return link.getresponse().status == 200
    return False


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory):
    """The server's base URL. Its key is `KEY`, and its context holds 2,048 tokens."""
    program, model = HOME / "env/bin/llama-server", HOME / "model.gguf"
    need(program.exists() and model.exists(), "llama-server")
    port, log = free_port(), tmp_path_factory.mktemp("llama") / "log"
    options = f"--host 127.0.0.1 --port {port} --api-key {KEY} -c 2048 -np 1 -t 1 --cache-ram 0"
    template = Path(__file__).with_name("smollm2-tools.jinja")
    command = [program, "-m", model, "--jinja", "--chat-template-file", template]
    with log.open("wb") as output:
        server = subprocess.Popen(
            [*command, *options.split(), "--offline", "--no-ui"], stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 120
        while not _is_ready(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()
