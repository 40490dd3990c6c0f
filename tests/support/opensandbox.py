"""A stand-in for the OpenSandbox server, after its specs/sandbox-lifecycle.yml.

A "container" is a bubblewrap sandbox on this machine's /usr, with `execd.py` inside.
"""

import json
import shutil
import socket
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import anabranch as ab
from anabranch.sandboxes._pool import close_pools
from support import need

KEY = "opensandbox-test-key"
IMAGE = "stand-in:1"


class Container:
    def __init__(self, request):
        self.request, self.renewals = request, []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
            argv = ["bwrap", "--unshare-all", "--cap-drop", "ALL", "--die-with-parent"]
            argv += [] if "networkPolicy" in request else ["--share-net"]
            argv += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--dir", "/var/tmp"]
            argv += ["--dir", "/home/user"]
            for path in ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", sys.base_prefix):
                argv += ["--ro-bind-try", path, path]
            argv += ["--ro-bind", Path(__file__).with_name("execd.py"), "/opt/execd.py"]
            argv += [Path(sys.executable).resolve(), "-IS", "/opt/execd.py", str(listener.fileno())]
            env = {"PATH": "/usr/bin:/bin", "HOME": "/home/user", **request.get("env", {})}
            self.process = subprocess.Popen(argv, env=env, pass_fds=[listener.fileno()])

    def kill(self):
        self.process.kill()
        self.process.wait()


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.live, self.paths = {}, []
        self.can_isolate = True
        # A sandbox dies with the thread that started it, so that has to be a lasting one.
        self.starter = ThreadPoolExecutor(1)

    def sandbox(self, image=IMAGE, **options):
        options = {"domain": f"127.0.0.1:{self.server_port}", "api_key": ab.Secret(KEY), **options}
        return ab.Sandbox(f"opensandbox:{image}", **options)

    def kill_all(self):
        while self.live:
            self.live.popitem()[1].kill()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def route(self, body):
        server, parts = self.server, self.path.partition("?")[0].split("/")[2:]
        server.paths.append(self.path)
        if self.headers.get("OPEN-SANDBOX-API-KEY") != KEY:
            return 401, {"code": "INVALID_API_KEY", "message": "Invalid API key."}
        if parts == ["sandboxes"]:
            if body["image"]["uri"] != IMAGE:
                return 500, {"code": "DOCKER::SANDBOX_IMAGE_PULL_FAILED", "message": "No image."}
            if "networkPolicy" in body and not server.can_isolate:
                message = "networkPolicy is not supported when docker network_mode=host."
                return 400, {"code": "SANDBOX::INVALID_PARAMETER", "message": message}
            server.live[id := uuid.uuid4().hex] = server.starter.submit(Container, body).result()
            state = {"status": {"state": "Running"}, "createdAt": datetime.now(UTC).isoformat()}
            return 202, {"id": id, "entrypoint": body["entrypoint"], **state}
        if len(parts) < 2 or parts[1] not in server.live:
            return 404, {"code": "DOCKER::SANDBOX_NOT_FOUND", "message": "Sandbox not found."}
        container = server.live[parts[1]]
        if self.command == "DELETE":
            server.live.pop(parts[1]).kill()
            return 204, None
        if parts[2] == "renew-expiration":
            container.renewals.append(datetime.fromisoformat(body["expiresAt"]))
            return 200, body
        return 200, {"endpoint": f"127.0.0.1:{container.port}"}

    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.route(json.loads(sent or "null"))
        data = b"" if answer is None else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_DELETE = do_GET


@pytest.fixture(scope="module")
def opensandbox():
    need(shutil.which("bwrap"), "bubblewrap")
    with Server() as server, server.starter:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        close_pools()
        server.kill_all()
        server.shutdown()
