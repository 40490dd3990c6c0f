"""A stand-in for `execd`, the daemon in an OpenSandbox container, which no package registry has.

It follows specs/execd-api.yaml of OpenSandbox, with the real one's habits: events are bare JSON,
output loses its line endings, and `$NAME` in a path is expanded. It runs inside the container,
on the descriptor that its argument names, or else on the usual port of loopback.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, data=b"", kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def body(self):
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(pieces)

    def do_GET(self):
        url = urlsplit(self.path)
        if url.path == "/ping":
            return self.reply(200)
        try:
            assert url.path == "/files/download"
            with open(os.path.expandvars(parse_qs(url.query)["path"][0]), "rb") as file:
                return self.reply(200, file.read(), "application/octet-stream")
        except OSError as error:
            answer = {"code": "FILE_NOT_FOUND", "message": str(error)}
            return self.reply(404, json.dumps(answer).encode())

    def do_POST(self):
        {"/files/upload": self.upload, "/command": self.execute}[self.path]()

    def upload(self):
        boundary = b"\r\n--" + self.headers.get_boundary().encode()
        parts = [p.partition(b"\r\n\r\n")[2] for p in (b"\r\n" + self.body()).split(boundary)[1:-1]]
        for described, data in zip(parts[::2], parts[1::2], strict=True):
            metadata = json.loads(described)
            path = os.path.expandvars(metadata["path"])
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                os.fchmod(file.fileno(), int(str(metadata["mode"]), 8))
                file.write(data)
        self.reply(200)

    def event(self, kind, **fields):
        event = {"type": kind, "timestamp": int(time.time() * 1000), **fields}
        self.wfile.write(json.dumps(event).encode() + b"\n\n")

    def execute(self):
        request = json.loads(self.body())
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.event("init", text=uuid.uuid4().hex)
        self.event("ping", text="pong")
        with tempfile.TemporaryFile(dir="/tmp") as out, tempfile.TemporaryFile(dir="/tmp") as err:
            process = subprocess.Popen(
                ["bash", "-c", request["command"]],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
            # Not wait(timeout), which polls.
            waiter = threading.Thread(target=process.wait, daemon=True)
            waiter.start()
            waiter.join(request.get("timeout", 1e9) / 1000)
            if waiter.is_alive():
                os.killpg(process.pid, signal.SIGKILL)
            code = max(process.wait(), -1)
            for kind, file in (("stdout", out), ("stderr", err)):
                file.seek(0)
                for line in file.read().decode(errors="replace").splitlines():
                    self.event(kind, text=line)
        if code:
            error = {"ename": "CommandExecError", "evalue": str(code), "traceback": []}
            self.event("error", error=error)
        else:
            self.event("execution_complete", execution_time=1)


if __name__ == "__main__":
    inherited = sys.argv[1:]
    server = ThreadingHTTPServer(("127.0.0.1", 44772), Handler, bind_and_activate=not inherited)
    if inherited:
        server.socket = socket.socket(fileno=int(inherited[0]))
    server.serve_forever()
