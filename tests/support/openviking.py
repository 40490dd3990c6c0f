"""The real OpenViking server, on loopback, with a stand-in for the models that it calls."""

import json
import os
import subprocess
import time
import urllib.request
from contextlib import contextmanager

from support import TOOLS, embeddings, free_port, need

KEY = "test-root-key"
SERVER = TOOLS / "openviking/bin/openviking-server"


@contextmanager
def serving(folder):
    """Yields the server's address, as a memory URL."""
    need(SERVER.exists(), "openviking")
    port = free_port()
    with embeddings.serving() as models, open(folder / "log", "wb") as log:
        model = {"provider": "openai", "api_base": models.url, "api_key": "x", "model": "words"}
        settings = {
            "server": {
                "host": "127.0.0.1",
                "port": port,
                "auth_mode": "trusted",
                "root_api_key": KEY,
            },
            "storage": {"workspace": str(folder / "data")},
            "enable_watch_scheduler": False,
            "embedding": {"dense": model | {"dimension": models.size}},
            "vlm": model,
        }
        (folder / "ov.conf").write_text(json.dumps(settings))
        process = subprocess.Popen(
            [SERVER, "--config", folder / "ov.conf"],
            env={
                "PATH": os.environ["PATH"],
                "HOME": str(folder),
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
                "DO_NOT_TRACK": "1",
            },
            cwd=folder,
            stdout=log,
            stderr=log,
        )
        try:
            _await_health(port, process, folder / "log")
            yield f"openviking+http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


def _await_health(port, process, log):
    deadline = time.monotonic() + 240
    while process.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
            return
        except OSError:
            time.sleep(0.2)
    raise RuntimeError(f"OpenViking did not start:\n{log.read_text()[-3000:]}")
