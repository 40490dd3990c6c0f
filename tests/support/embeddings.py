"""An OpenAI-style embeddings endpoint that hashes words, for tests of what surrounds a model."""

import json
import re
import threading
import time
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SYNONYMS = {"beverage": "tea", "canine": "dog"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.keys.append(self.headers["Authorization"])
        server.paths.append(self.path)
        server.times.append(time.monotonic())
        status, reply = server.faults.pop(0) if server.faults else (200, None)
        if reply is None and "input" in body:
            texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
            server.texts += texts
            data = [{"index": n, "embedding": server.embed(text)} for n, text in enumerate(texts)]
            reply = {"data": data, "usage": {"prompt_tokens": 1, "total_tokens": 1}}
        elif reply is None:  # OpenViking also asks a chat model to describe its folders
            message = {"role": "assistant", "content": "Notes."}
            reply = {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
        payload = json.dumps(reply).encode()
        self.send_response(status)
        if status != 200 and server.retry_after:
            self.send_header("Retry-After", server.retry_after)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *args):
        pass


class Endpoint(ThreadingHTTPServer):
    """Change `salt` or `size` to swap the model; queue (status, JSON) pairs in `faults`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.salt, self.size, self.bias = "", 512, 0.0
        self.texts, self.keys, self.paths, self.faults = [], [], [], []
        self.times = []
        self.retry_after = None

    def embed(self, text):
        vector = [0.0] * self.size
        vector[0] = 0.01 + self.bias
        for word in re.findall(r"[a-z0-9]{3,}|[^\x00-\x7f]", text.lower()):
            code = zlib.crc32((SYNONYMS.get(word, word) + self.salt).encode())
            vector[1 + code % (self.size - 1)] += 1 + (code >> 16) % 97 / 1000
        return vector


@contextmanager
def serving():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
